//! Bounds on a mask over a whole tile, by interval arithmetic.
//!
//! The bounds are sound but not tight. A tile that they leave undecided is evaluated pair by pair.

use super::{
    graph::{Binary, Depends, Id, Kind, Leaf, Node, Unary},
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

struct Analysis<'a> {
    scope: &'a Scope,
    site: &'a SiteExpand,
    /// The offset of the tile's last query and last key.
    last: i32,
    known: HashMap<Id, IntervalExpand>,
}

impl Analysis<'_> {
    fn constant(&self, low: i32, high: i32) -> IntervalExpand {
        between::expand(self.scope, low.into(), high.into())
    }

    /// `None` where nothing is known. Floats are not tracked.
    fn bound(&self, id: Id) -> Option<IntervalExpand> {
        let (scope, graph, last) = (self.scope, self.site.graph(), self.last);
        let at = |offsets| self.site.value(scope, id, offsets);
        let of = |operand: Id| self.known.get(&operand).copied();
        let kind = graph.kind(id);
        let uniform = graph.depends(id).within_tile() == Depends::NOTHING;
        Some(match (kind, graph.node(id)) {
            (Kind::Float, _) => return None,
            (Kind::Bool, _) if uniform => truth::expand(scope, at((0, 0)).into(), at((0, 0)).into()),
            (_, Node::Leaf(Leaf::Distance)) => between::expand(scope, at((0, last)).into(), at((last, 0)).into()),
            (_, node) if uniform || matches!(node, Node::Leaf(_)) => {
                between::expand(scope, at((0, 0)).into(), at((last, last)).into())
            }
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
            // Nothing is known of a float or a load, whatever it is made of.
            if graph.kind(id) == Kind::Float || matches!(graph.node(id), Node::Load { .. }) {
                continue;
            }
            let operands = graph.node(id).operands();
            operations += usize::from(!operands.is_empty());
            if operations <= MOST_OPERATIONS {
                waiting.extend(operands.into_iter().filter(|&operand| nodes.insert(operand)));
            }
        }
        nodes
    }

    fn run(mut self, root: Id) -> IntervalExpand {
        for id in self.nodes(root) {
            let bounds = match (self.bound(id), self.site.graph().kind(id)) {
                (Some(bounds), _) => bounds,
                (None, Kind::Int) => self.constant(i32::MIN, i32::MAX),
                (None, Kind::Bool) => self.constant(0, 1),
                (None, Kind::Float) => continue,
            };
            self.known.insert(id, bounds);
        }
        self.known[&root]
    }
}

/// Bounds the mask rule over the square of `size` queries and keys that starts at `site`.
#[cube]
pub fn keep_bounds(site: &Site, #[comptime] size: usize) -> Interval {
    intrinsic!(|scope| {
        let analysis = Analysis { scope, site, last: size as i32 - 1, known: HashMap::new() };
        analysis.run(site.bound.rule.keep.expect("a mask rule"))
    })
}
