//! How much code a rule becomes, which decides how much of it a kernel unrolls.

use super::{Binary, Depends, Graph, Id, Kind, Node, Offsets, SiteExpand, Unary, site::shared_place};
use std::collections::HashSet;

/// An atomic add to a learned tensor's gradient, with its branch and the offset of its element.
const ADD_COST: usize = 30;

/// What a kernel wants of a rule at each score.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Use {
    Keep,
    Score,
    ScoreAndSlope,
    /// The gradients of the learned tensors.
    Gradients,
}

/// Roughly the instructions of one node.
fn cost(graph: &Graph, id: Id) -> usize {
    let is_exact = !graph.depends(id).on(Depends::SCORE);
    match *graph.node(id) {
        Node::Int(_) | Node::Float(_) | Node::Bool(_) | Node::IntParam(_) | Node::FloatParam(_) => 0,
        Node::Load { ref indices, .. } => {
            3 + 4 * indices.iter().filter(|&&index| graph.depends(index).within_tile() != Depends::NOTHING).count()
        }
        Node::Binary(Binary::Pow, ..) => 100,
        Node::Binary(Binary::ClampMin | Binary::ClampMax, ..) => 2,
        Node::Unary(Unary::Sin | Unary::Cos, _) => {
            if is_exact {
                100
            } else {
                5
            }
        }
        Node::Unary(Unary::Exp | Unary::Ln | Unary::Sqrt | Unary::Tanh | Unary::Recip, _) if is_exact => 15,
        Node::Binary(Binary::Div | Binary::Rem, _, divisor) => match graph.node(divisor) {
            Node::Int(_) => 4,
            _ if graph.kind(id) == Kind::Int || is_exact => 20,
            _ => 2,
        },
        _ => 1,
    }
}

impl SiteExpand {
    /// Roughly the instructions that it takes to evaluate the rule at all of `places`.
    pub fn cost(&self, wanted: Use, places: &[Offsets]) -> usize {
        let (rule, learned) = (&self.bound.rule, self.learned());
        let roots: Vec<Id> = match wanted {
            Use::Keep => rule.keep.into_iter().collect(),
            Use::Score => rule.score.into_iter().collect(),
            Use::ScoreAndSlope => rule.score.into_iter().chain(self.bound.slope).collect(),
            Use::Gradients => learned.iter().flat_map(|learned| [learned.load, learned.derivative]).collect(),
        };
        let adds = learned.iter().filter(|_| wanted == Use::Gradients).map(|learned| learned.load);
        let adds = adds.filter(|&load| self.graph().depends(load).within_tile() != Depends::NOTHING);
        self.cost_of(&self.graph().reachable(roots), places)
            + adds.map(|load| ADD_COST * self.copies(load, places).len()).sum::<usize>()
    }

    /// Of those of `nodes` that this site has not emitted yet.
    pub(super) fn cost_of(&self, nodes: &[Id], places: &[Offsets]) -> usize {
        let missing =
            |id: Id| self.copies(id, places).into_iter().filter(|&place| !self.has_emitted(id, place)).count();
        nodes.iter().map(|&id| cost(self.graph(), id) * missing(id)).sum()
    }

    /// The places that need a copy of a node of their own.
    fn copies(&self, id: Id, places: &[Offsets]) -> HashSet<Offsets> {
        places.iter().map(|&at| shared_place(self.graph().depends(id), at)).collect()
    }
}
