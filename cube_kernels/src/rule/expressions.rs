//! The expressions of one call.

use super::{
    derivative,
    graph::{Depends, Graph, Id, Leaf, Node, Part},
};

/// The expressions of one call. This is the part that is compiled, and so keys the kernels.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Rule {
    /// Holds the expressions below.
    pub graph: Graph,
    /// The score that enters the softmax, from the scaled dot product.
    pub score: Option<Id>,
    /// Whether a pair is visible, apart from the band and the key limit.
    pub keep: Option<Id>,
    /// The number of keys of a batch entry that may be read at all.
    pub key_limit: Option<Id>,
    /// A logit of each head that joins the softmax and has no value. It is a [`Node::Load`].
    pub sink: Option<Id>,
    /// Whether dropout leaves a weight. The only capture that it reads is its seed.
    pub retain: Option<Id>,
    /// A backward kernel adds each score's share to the sink's gradient, which otherwise comes from the deltas.
    pub sums_sink_by_score: bool,
}

impl Rule {
    /// What the visible pairs depend on, apart from the band.
    pub fn mask_depends(&self) -> Depends {
        let roots = [self.keep, self.key_limit].into_iter().flatten();
        roots.fold(Depends::NOTHING, |all, root| all | self.graph.depends(root))
    }

    /// Whether the mask rule is the same for all queries of a head, as padding is.
    pub(crate) fn masks_keys_alone(&self) -> bool {
        !self.mask_depends().on(Depends::QUERY | Depends::DISTANCE)
    }

    /// Whether it is also the same for all heads.
    pub(crate) fn masks_rows_alike(&self) -> bool {
        self.masks_keys_alone() && !self.mask_depends().on(Depends::HEAD)
    }

    /// Whether it treats a pair alike wherever that lies, in whichever sequence.
    pub(crate) fn ignores_places(&self) -> bool {
        let is_place = |id| matches!(self.graph.node(id), Node::Leaf(leaf) if !matches!(leaf, Leaf::Score | Leaf::Head | Leaf::Index(_)));
        self.keep.or(self.key_limit).or(self.retain).is_none()
            && !self.graph.reachable(self.score).into_iter().any(is_place)
    }

    /// Whether the score or the sink reads a capture. One that only the mask reads has no gradient.
    pub fn is_differentiable_in(&self, capture: usize) -> bool {
        !self.reads([self.score, self.sink], capture).is_empty()
    }

    /// The loads of a capture in the expressions `roots`.
    pub(crate) fn reads<const N: usize>(&self, roots: [Option<Id>; N], capture: usize) -> Vec<Id> {
        let mut nodes = self.graph.reachable(roots.into_iter().flatten());
        nodes.retain(|&id| matches!(*self.graph.node(id), Node::Load { capture: read, .. } if read == capture));
        nodes
    }

    /// The captures that the visible pairs depend on.
    pub(crate) fn mask_captures(&self) -> impl Iterator<Item = usize> {
        let nodes = self.graph.reachable(self.keep.into_iter().chain(self.key_limit)).into_iter();
        nodes.filter_map(|id| if let Node::Load { capture, .. } = *self.graph.node(id) { Some(capture) } else { None })
    }

    /// Whether it keeps a value for each row and column of a tile.
    pub(crate) fn holds_registers(&self) -> bool {
        self.gathers(self.keep) || self.gathers(self.score) || self.retain.is_some()
    }

    /// Whether the expression `root` reads a tensor at places that differ within a tile.
    pub(crate) fn gathers(&self, root: Option<Id>) -> bool {
        let varies = |id: Id| self.graph.depends(id).within_tile() != Depends::NOTHING;
        self.graph.reachable(root).into_iter().any(|id| matches!(self.graph.node(id), Node::Load { .. }) && varies(id))
    }

    /// The first read by the score rule of a tensor that has an element for each score, as a bias has: its capture,
    /// and its node. Its batch entry and its head are the score's own, or the first.
    pub fn pairwise_load(&self) -> Option<(usize, Id)> {
        let is = |index: Id, leaf: Leaf| *self.graph.node(index) == Node::Leaf(leaf);
        let is_outer = |index: Id, leaf: Leaf| is(index, leaf) || *self.graph.node(index) == Node::Int(0);
        self.graph.reachable(self.score).into_iter().find_map(|id| match *self.graph.node(id) {
            Node::Load { capture, part: Part::Float, ref indices } => {
                let [batch, head, query, key] = indices[..] else { return None };
                let is_pairwise = is(query, Leaf::Query) && is(key, Leaf::Key);
                (is_pairwise && is_outer(batch, Leaf::Batch) && is_outer(head, Leaf::Head)).then_some((capture, id))
            }
            _ => None,
        })
    }

    /// The capture of the [pairwise load](Self::pairwise_load), if that is its only read and is just added to the score.
    pub(crate) fn added_bias(&self) -> Option<usize> {
        let (capture, load) = self.pairwise_load()?;
        let mut graph = self.graph.clone();
        let derivative = derivative::derivatives(&mut graph, self.score?, &[load])[0]?;
        let is_only_read = self.reads([self.score, self.sink], capture).len() == 1;
        (is_only_read && *graph.node(derivative) == Node::float(1.0)).then_some(capture)
    }

    /// Whether the derivative to the score is anything but one.
    pub(crate) fn has_slope(&self) -> bool {
        derivative::slope(&mut self.graph.clone(), self.score).is_some()
    }
}

/// The run-time scalars of a rule, by slot.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Params {
    /// The values of [`Node::IntParam`].
    pub ints: Vec<i32>,
    /// The values of [`Node::FloatParam`].
    pub floats: Vec<f64>,
}
