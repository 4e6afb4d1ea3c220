//! Bounds on a mask over a whole tile, by interval arithmetic.
//!
//! Nothing is known of a float or of what a tensor holds, unless all that it is made of is constant over the tile, as
//! the number of a block is. The bounds are sound but not tight. A tile that they leave undecided is evaluated pair by pair.

use super::{
    expressions::Rule,
    graph::{Binary, Depends, Graph, Id, Kind, Leaf, Node, Unary},
    ops,
    site::{Site, SiteExpand},
};
use cubecl::{intrinsic, prelude::*};
use std::collections::{BTreeSet, HashMap, VecDeque};

/// Bounding an operation takes some 60 instructions. In a larger mask, only those nearest to the result are bounded.
const MOST_OPERATIONS: usize = 128;

/// Inclusive bounds. A boolean counts as 0 or 1.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Interval {
    pub low: i32,
    pub high: i32,
}

#[cube]
fn between(low: i32, high: i32) -> Interval {
    Interval { low, high }
}

#[cube]
fn truth(always: bool, sometimes: bool) -> Interval {
    between(select(always, 1i32, 0i32), select(sometimes, 1i32, 0i32))
}

/// `bounds` if they are `valid`, and else every integer.
#[cube]
fn only_if(valid: bool, bounds: Interval) -> Interval {
    between(select(valid, bounds.low, i32::MIN), select(valid, bounds.high, i32::MAX))
}

/// The largest magnitude, as a float so that it cannot overflow.
#[cube]
fn magnitude(a: Interval) -> f32 {
    max(f32::cast_from(a.low).abs(), f32::cast_from(a.high).abs())
}

/// Whether a result of this magnitude surely did not wrap; the margin covers float rounding.
#[cube]
fn fits(magnitude: f32) -> bool {
    magnitude < 2.0e9f32
}

/// The hull of an operation at the four corners, which bounds it if it is monotonic in each operand.
#[cube]
fn corners(#[comptime] op: Binary, a: Interval, b: Interval) -> Interval {
    let (w, x) = (ops::int_binary(op, a.low, b.low), ops::int_binary(op, a.low, b.high));
    let (y, z) = (ops::int_binary(op, a.high, b.low), ops::int_binary(op, a.high, b.high));
    between(min(min(w, x), min(y, z)), max(max(w, x), max(y, z)))
}

#[cube]
fn remainder(a: Interval, b: Interval) -> Interval {
    let quotient = corners(Binary::Div, a, b);
    let exact = corners(Binary::Rem, a, b);
    let one_period = b.low == b.high && quotient.low == quotient.high;
    let largest = max(b.high, 1i32) - 1;
    let low = select(one_period, exact.low, select(a.low < 0, -largest, 0i32));
    only_if(b.low > 0, between(low, select(one_period, exact.high, largest)))
}

#[cube]
fn int_binary(#[comptime] op: Binary, a: Interval, b: Interval) -> Interval {
    match op {
        Binary::Add | Binary::Sub => only_if(fits(magnitude(a) + magnitude(b)), corners(op, a, b)),
        Binary::Mul => only_if(fits(magnitude(a) * magnitude(b)), corners(op, a, b)),
        Binary::Div => only_if(b.low > 0, corners(op, a, b)),
        Binary::Rem => remainder(a, b),
        Binary::Min | Binary::Max => corners(op, a, b),
        Binary::Shr => only_if(b.low == b.high, corners(op, a, b)),
        Binary::Lt => truth(a.high < b.low, a.low < b.high),
        Binary::Le => truth(a.high <= b.low, a.low <= b.high),
        Binary::Eq => truth(a.high == b.low && a.low == b.high, a.low <= b.high && b.low <= a.high),
        _ => only_if(a.low == a.high && b.low == b.high, corners(op, a, b)),
    }
}

#[cube]
fn absolute(a: Interval) -> Interval {
    let negated = corners(Binary::Sub, between(0i32, 0i32), a);
    only_if(fits(magnitude(a)), between(max(max(a.low, negated.low), 0i32), max(a.high, negated.high)))
}

#[cube]
fn either(when: Interval, a: Interval, b: Interval) -> Interval {
    let (always, never) = (when.low == 1, when.high == 0);
    between(
        select(always, a.low, select(never, b.low, min(a.low, b.low))),
        select(always, a.high, select(never, b.high, max(a.high, b.high))),
    )
}

#[cube]
fn is_point(so_far: bool, a: Interval) -> bool {
    so_far && a.low == a.high
}

#[cube]
fn widened(value: i32, below: i32, above: i32) -> Interval {
    between(value - below, value + above)
}

/// Whether a node has no bounds, whatever its operands have.
fn is_opaque(graph: &Graph, id: Id) -> bool {
    graph.kind(id) == Kind::Float || graph.depends(id).on(Depends::INDEX)
}

/// Whether a node is a load, or is made of what [has no bounds](is_opaque).
fn needs_constants(graph: &Graph, id: Id) -> bool {
    matches!(graph.node(id), Node::Load { .. })
        || graph.node(id).operands().into_iter().any(|operand| is_opaque(graph, operand))
}

/// The nearest nodes under `id` that have bounds and vary within a tile.
fn bounded_parts(graph: &Graph, id: Id) -> Vec<Id> {
    let (mut waiting, mut parts) = (BTreeSet::from_iter(graph.node(id).operands()), Vec::new());
    // A node's operands come before it, so none is visited twice.
    while let Some(id) = waiting.pop_last() {
        match is_opaque(graph, id) {
            true => waiting.extend(graph.node(id).operands()),
            false => parts.extend((graph.depends(id).within_tile() != Depends::NOTHING).then_some(id)),
        }
    }
    parts
}

/// For each node, whether it may be the same for many keys in a row.
fn coarse_nodes(graph: &Graph, root: Id) -> HashMap<Id, bool> {
    let mut are_coarse = HashMap::new();
    for id in graph.reachable([root]) {
        let is_coarse = match *graph.node(id) {
            Node::Leaf(leaf) => !matches!(leaf, Leaf::Key | Leaf::Distance),
            Node::Binary(op, a, _)
                if graph.kind(a) == Kind::Int
                    && !needs_constants(graph, id)
                    && (op.compares() || matches!(op, Binary::Div | Binary::Shr)) =>
            {
                true
            }
            ref node => node.operands().iter().all(|operand| are_coarse[operand]),
        };
        are_coarse.insert(id, is_coarse);
    }
    are_coarse
}

impl Rule {
    /// Whether [`keep_bounds`] is likely to settle most tiles: the mask reads no tensor and no float key by key.
    pub(crate) fn has_bounded_mask(&self) -> bool {
        let are_coarse = self.keep.map(|keep| coarse_nodes(&self.graph, keep)).unwrap_or_default();
        are_coarse.iter().all(|(&id, &is_coarse)| is_coarse || !needs_constants(&self.graph, id))
    }
}

struct Analysis<'a> {
    scope: &'a Scope,
    site: &'a SiteExpand,
    /// How far the tile's last query and last key lie from its first.
    last: (NativeExpand<i32>, NativeExpand<i32>),
    are_coarse: HashMap<Id, bool>,
    known: HashMap<Id, IntervalExpand>,
}

impl Analysis<'_> {
    fn constant(&self, low: i32, high: i32) -> IntervalExpand {
        between::expand(self.scope, low.into(), high.into())
    }

    /// A node's value at the tile's first query and key.
    fn corner(&self, id: Id) -> IntervalExpand {
        let value = self.site.value(self.scope, id, (0, 0));
        match self.site.graph().kind(id) {
            Kind::Bool => truth::expand(self.scope, value.into(), value.into()),
            _ => between::expand(self.scope, value.into(), value.into()),
        }
    }

    fn anything(&self, id: Id) -> IntervalExpand {
        if self.site.graph().kind(id) == Kind::Bool { self.constant(0, 1) } else { self.constant(i32::MIN, i32::MAX) }
    }

    /// Its value, where all that it is made of is constant.
    fn if_constant(&self, id: Id) -> Option<IntervalExpand> {
        let (scope, parts) = (self.scope, bounded_parts(self.site.graph(), id));
        let parts: Option<Vec<_>> = parts.iter().map(|part| self.known.get(part).copied()).collect();
        let parts = parts.filter(|_| self.are_coarse[&id])?;
        let are_points = parts.into_iter().fold(true.into(), |so_far, part| is_point::expand(scope, so_far, part));
        Some(either::expand(scope, truth::expand(scope, are_points, are_points), self.corner(id), self.anything(id)))
    }

    /// `None` where nothing is known.
    fn bound(&self, id: Id) -> Option<IntervalExpand> {
        let (scope, graph, (queries, keys)) = (self.scope, self.site.graph(), self.last);
        let moving = |below, above| widened::expand(scope, self.site.value(scope, id, (0, 0)).into(), below, above);
        let of = |operand: Id| self.known.get(&operand).copied();
        let kind = graph.kind(id);
        let uniform = graph.depends(id).within_tile() == Depends::NOTHING;
        Some(match (kind, graph.node(id)) {
            _ if uniform => self.corner(id),
            _ if needs_constants(graph, id) => self.if_constant(id)?,
            (_, Node::Leaf(Leaf::Distance)) => moving(keys, queries),
            (_, Node::Leaf(Leaf::Query)) => moving(0.into(), queries),
            (_, Node::Leaf(Leaf::Key)) => moving(0.into(), keys),
            (Kind::Bool, &Node::Unary(Unary::Not, a)) => {
                corners::expand(scope, Binary::Sub, self.constant(1, 1), of(a)?)
            }
            (_, &Node::Unary(Unary::Neg, a)) => int_binary::expand(scope, Binary::Sub, self.constant(0, 0), of(a)?),
            (_, &Node::Unary(Unary::Abs, a)) => absolute::expand(scope, of(a)?),
            (_, &Node::Unary(Unary::ToInt, a)) => of(a)?,
            (Kind::Bool, &Node::Binary(op @ (Binary::And | Binary::Or | Binary::Xor), a, b)) => {
                corners::expand(scope, op, of(a)?, of(b)?)
            }
            (_, &Node::Binary(op, a, b)) => int_binary::expand(scope, op, of(a)?, of(b)?),
            (_, &Node::Select(when, a, b)) => either::expand(scope, of(when)?, of(a)?, of(b)?),
            _ => return None,
        })
    }

    /// The nodes of `root` that get bounds, operands first.
    fn nodes(&self, root: Id) -> BTreeSet<Id> {
        let graph = self.site.graph();
        let (mut nodes, mut waiting, mut operations) = (BTreeSet::from([root]), VecDeque::from([root]), 0);
        while let Some(id) = waiting.pop_front() {
            let operands = match needs_constants(graph, id) {
                true if self.are_coarse[&id] => bounded_parts(graph, id),
                true => continue,
                false => graph.node(id).operands(),
            };
            operations += usize::from(!operands.is_empty());
            if operations <= MOST_OPERATIONS {
                waiting.extend(operands.into_iter().filter(|&operand| nodes.insert(operand)));
            }
        }
        nodes
    }

    fn run(mut self, root: Id) -> IntervalExpand {
        for id in self.nodes(root) {
            let bounds = self.bound(id).unwrap_or_else(|| self.anything(id));
            self.known.insert(id, bounds);
        }
        self.known[&root]
    }
}

/// Bounds the mask rule over so many `queries` and `keys` from `site` on.
#[cube]
pub fn keep_bounds(site: &Site, queries: i32, keys: i32) -> Interval {
    let last = (queries - 1, keys - 1);
    intrinsic!(|scope| {
        let keep = site.bound.rule.keep.expect("a mask rule");
        Analysis { scope, site, last, are_coarse: coarse_nodes(site.graph(), keep), known: HashMap::new() }.run(keep)
    })
}
