//! How much code a rule becomes, which decides how much of it a kernel unrolls.

use super::{
    bind::Bound,
    expressions::Rule,
    graph::{Binary, Depends, Graph, Id, Kind, Node, Unary},
};
use std::collections::HashSet;

/// How far a score lies from its site: `(queries, keys)`.
pub type Offsets = (i32, i32);

/// The one place that stands for all those where a node that varies with `depends` has the value that it has `at`.
pub(super) fn shared_place(depends: Depends, at: Offsets) -> Offsets {
    match depends.within_tile() {
        Depends::NOTHING => (0, 0),
        Depends::QUERY => (at.0, 0),
        Depends::KEY => (0, at.1),
        Depends::DISTANCE => (at.0 - at.1, 0),
        _ => at,
    }
}

/// An atomic add to a learned tensor's gradient, with its branch and the offset of its element.
const ADD_COST: usize = 30;

/// What a kernel wants of a rule at each score.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Use {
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
        Node::Unary(Unary::Atan | Unary::Erf, _) => 30,
        Node::Unary(Unary::Log2, _) if is_exact => 60,
        Node::Sum(..) => 6,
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

/// From this cost of one score on, a mask is faster to look up than to evaluate.
const COSTLY_MASK: usize = 6;

impl Rule {
    /// Whether the mask takes many instructions that no two scores of a tile can share.
    pub(crate) fn has_costly_mask(&self) -> bool {
        let is_shared = |id: Id| shared_place(self.graph.depends(id), (3, 1)) != (3, 1);
        let own = self.graph.reachable(self.keep).into_iter().filter(|&id| !is_shared(id));
        own.map(|id| cost(&self.graph, id)).sum::<usize>() >= COSTLY_MASK
    }
}

fn term_cost(graph: &Graph, sum: Id) -> usize {
    let inside = graph.reachable([sum]).into_iter().filter(|&id| graph.depends(id).on(Depends::INDEX));
    inside.map(|id| cost(graph, id)).sum()
}

/// Whether a node has been emitted for a place, and so costs nothing more.
type IsEmitted<'a> = &'a dyn Fn(Id, Offsets) -> bool;

impl Bound {
    /// Roughly the instructions that it takes to evaluate the rule at all of `places`.
    pub fn cost(&self, wanted: Use, places: &[Offsets], is_emitted: IsEmitted<'_>) -> usize {
        let (rule, learned) = (&self.rule, &self.learned);
        let roots: Vec<Id> = match wanted {
            Use::Keep => rule.keep.into_iter().collect(),
            Use::Score => rule.score.into_iter().collect(),
            Use::ScoreAndSlope => rule.score.into_iter().chain(self.slope).collect(),
            Use::Gradients => learned.iter().flat_map(|learned| [learned.load, learned.derivative]).collect(),
        };
        let adds = learned.iter().filter(|_| wanted == Use::Gradients).map(|learned| learned.load);
        let adds = adds.filter(|&load| rule.graph.depends(load).within_tile() != Depends::NOTHING);
        let nodes = rule.graph.reachable(roots);
        // These sums get a loop for each place, and their terms share nothing.
        let is_apart = |id: Id| wanted == Use::Keep || rule.graph.depends(id).on(Depends::SCORE);
        let repeated = nodes.iter().filter(|&&id| matches!(rule.graph.node(id), Node::Sum(..)) && is_apart(id));
        self.cost_of(&nodes, places, is_emitted)
            + repeated
                .map(|&sum| term_cost(&rule.graph, sum) * (self.copies(sum, places).len().max(1) - 1))
                .sum::<usize>()
            + adds.map(|load| ADD_COST * self.copies(load, places).len()).sum::<usize>()
    }

    pub fn cost_of(&self, nodes: &[Id], places: &[Offsets], is_emitted: IsEmitted<'_>) -> usize {
        let missing = |id: Id| self.copies(id, places).into_iter().filter(|&place| !is_emitted(id, place)).count();
        nodes.iter().map(|&id| cost(&self.rule.graph, id) * missing(id)).sum()
    }

    /// The places that need a copy of a node of their own.
    fn copies(&self, id: Id, places: &[Offsets]) -> HashSet<Offsets> {
        places.iter().map(|&at| shared_place(self.rule.graph.depends(id), at)).collect()
    }
}
