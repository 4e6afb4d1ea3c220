//! Inlining a rule into a kernel.
//!
//! A unit's scores lie at fixed offsets from one query and one key. A node is emitted once for each
//! value of the offsets that it depends on, so what varies only with the key is computed once per
//! column, what varies only with the distance once per diagonal, and so on.
//!
//! A float that does not depend on the score may be floored or compared, so it is computed as Rust computes it. No
//! float of a rule is a constant to the compilers, whose folds would lose a NaN.

use super::{
    bind::{Axis, Bound, LearnedLoad, RuleArgs},
    cost::{Offsets, Use, shared_place},
    graph::{Binary, Depends, Graph, Id, Kind, Leaf, Node, Part, Unary},
    ops,
};
use crate::launch::{Arithmetic, BufferExpand, Real, contracted, opaque, opaque_cube_type, real, rounded};
use cubecl::{frontend::branch::for_expand, intrinsic, ir::ExpandValue, prelude::*};
use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap},
    rc::Rc,
};

/// An engine's elementary functions. A rule uses them on values that depend on the score, which are
/// inexact anyway; positions and captures always get exact ones, as they may be floored or compared.
#[cube]
pub trait Maths: 'static {
    fn apply(#[comptime] op: Unary, x: Real) -> Real;
}

/// The runtime's own functions.
pub struct Exact;

#[cube]
impl Maths for Exact {
    fn apply(#[comptime] op: Unary, x: Real) -> Real {
        ops::float_unary(op, x)
    }
}

/// The most instructions that are hoisted out of a mainloop, as [`SiteExpand::cost`] counts them.
const MOST_HOISTED: usize = 8000;

/// A rule at one place. What it emits is visible only in the block where that happens, so each
/// branch or loop body evaluates on a site of its own, made by [`Site::at`].
pub struct Site;

#[derive(Clone)]
pub struct SiteExpand {
    pub(super) bound: Rc<Bound>,
    maths: fn(&Scope, Unary, NativeExpand<Real>) -> NativeExpand<Real>,
    leaves: HashMap<Leaf, ExpandValue>,
    emitted: RefCell<HashMap<(Id, Offsets), ExpandValue>>,
    scores: RefCell<HashMap<Offsets, ExpandValue>>,
}

opaque_cube_type!(Site, SiteExpand);

impl SiteExpand {
    pub fn graph(&self) -> &Graph {
        &self.bound.rule.graph
    }

    /// Reads the value now: a mutable variable would be read when it is used.
    fn with(mut self, scope: &Scope, leaf: Leaf, value: NativeExpand<i32>) -> Self {
        self.leaves.insert(leaf, value.read_value(scope).into());
        self
    }

    /// Emits the parts of the rule that vary with nothing in a tile but `axis`.
    fn hoist(&self, scope: &Scope, axis: Depends, places: &[Offsets]) {
        let rule = &self.bound.rule;
        let mut nodes = self.graph().reachable([rule.score, rule.keep, rule.retain].into_iter().flatten());
        nodes.retain(|&id| [Depends::NOTHING, axis].contains(&self.graph().depends(id).within_tile()));
        nodes.retain(|&id| !self.graph().depends(id).on(Depends::INDEX));
        if self.bound.cost_of(&nodes, places, &self.is_emitted()) <= MOST_HOISTED {
            for &place in places {
                for &id in &nodes {
                    self.value(scope, id, place);
                }
            }
        }
    }

    fn is_emitted(&self) -> impl Fn(Id, Offsets) -> bool {
        |id, place| self.emitted.borrow().contains_key(&(id, place))
    }

    /// Roughly the instructions that this site would add to give what is `wanted` at all of `places`.
    pub fn cost(&self, wanted: Use, places: &[Offsets]) -> usize {
        self.bound.cost(wanted, places, &self.is_emitted())
    }

    pub fn value(&self, scope: &Scope, id: Id, at: Offsets) -> ExpandValue {
        let key = shared_place(self.graph().depends(id), at);
        if let Some(&value) = self.emitted.borrow().get(&(id, key)) {
            return value;
        }
        let value = self.emit(scope, id, at);
        self.emitted.borrow_mut().insert((id, key), value);
        value
    }

    fn emit(&self, scope: &Scope, id: Id, at: Offsets) -> ExpandValue {
        match *self.graph().node(id) {
            Node::Leaf(leaf) => self.leaf(scope, leaf, at),
            Node::Int(value) => value.into(),
            Node::Float(bits) => opaque::expand(scope, real::expand(scope, f64::from_bits(bits))).into(),
            Node::Bool(value) => value.into(),
            Node::IntParam(slot) => self.bound.ints[slot].into(),
            Node::FloatParam(slot) => self.bound.floats[slot].into(),
            Node::Load { capture, part, .. } => {
                let buffer = &self.bound.captures[capture].values;
                let offset = self.offset(scope, id, at, |axis| axis.stride);
                match part {
                    Part::Float => buffer.__expand_load_method::<Real>(scope, offset).into(),
                    Part::Bool => ops::load_bool::expand(scope, buffer, offset).into(),
                    _ => ops::load_int::expand(scope, buffer, offset, buffer.dtype(), part).into(),
                }
            }
            Node::Sum(..) => {
                self.emit_at(scope, id, &[at]);
                self.value(scope, id, at)
            }
            Node::Unary(Unary::Detach, a) => self.value(scope, a, at),
            Node::Unary(op, a) => self.unary(scope, op, a, at),
            Node::Binary(op, a, b) => self.binary(scope, op, a, b, at),
            Node::Select(when, a, b) => {
                let [when, a, b] = [when, a, b].map(|id| self.value(scope, id, at));
                match self.graph().kind(id) {
                    Kind::Int => select::expand::<i32>(scope, when.into(), a.into(), b.into()).into(),
                    Kind::Float => select::expand::<Real>(scope, when.into(), a.into(), b.into()).into(),
                    Kind::Bool => select::expand::<bool>(scope, when.into(), a.into(), b.into()).into(),
                }
            }
        }
    }

    /// Emits a node at all of `places`. A sum takes one loop for all, in which they share their loads.
    fn emit_at(&self, scope: &Scope, id: Id, places: &[Offsets]) {
        let (&Node::Sum(count, term), depends) = (self.graph().node(id), self.graph().depends(id)) else {
            return places.iter().for_each(|&at| _ = self.value(scope, id, at));
        };
        let mut missing: BTreeMap<_, _> = places.iter().map(|&at| (shared_place(depends, at), at)).collect();
        missing.retain(|&place, _| !self.is_emitted()(id, place));
        if missing.is_empty() {
            return;
        }
        let places: Vec<_> = missing.values().copied().collect();
        let zero = || RuntimeCell::<Real>::__expand_new(scope, real::expand(scope, 0.0));
        let totals: Vec<_> = places.iter().map(|_| zero()).collect();
        let add = if depends.on(Depends::SCORE) { contracted::expand } else { rounded::expand };
        self.for_each_index(scope, count, &[term], &places, |scope, site| {
            for (&at, total) in places.iter().zip(&totals) {
                let sum =
                    add(scope, Arithmetic::Add, total.__expand_read_method(scope), site.value(scope, term, at).into());
                total.__expand_store_method(scope, sum);
            }
        });
        for (place, total) in missing.into_keys().zip(totals) {
            self.emitted.borrow_mut().insert((id, place), total.__expand_read_method(scope).read_value(scope).into());
        }
    }

    /// Emits the loop of a sum of `count` terms, whose `body` will ask for `roots` at `places`. What those need from
    /// outside the loop is emitted before it.
    pub fn for_each_index(
        &self,
        scope: &Scope,
        count: u32,
        roots: &[Id],
        places: &[Offsets],
        body: impl Fn(&Scope, &Self),
    ) {
        let mut outside = self.graph().reachable(roots.iter().copied());
        outside.retain(|&id| !self.graph().depends(id).on(Depends::INDEX));
        outside.into_iter().for_each(|id| self.emit_at(scope, id, places));
        let indices = RangeExpand::new(0u32.into(), self.__expand_unknown_method(scope, count as usize));
        for_expand(scope, indices, false, |scope, index| {
            let site = self.clone().with(scope, Leaf::Index(count), i32::__expand_cast_from::<u32>(scope, index));
            // A gradient's loop may ask for a sum at a place of its own, and sums of one length share their index node.
            site.emitted.borrow_mut().retain(|&(id, _), _| !self.graph().depends(id).on(Depends::INDEX));
            body(scope, &site)
        });
    }

    fn leaf(&self, scope: &Scope, leaf: Leaf, at: Offsets) -> ExpandValue {
        let add = |op, a: ExpandValue, b: ExpandValue| ops::int_binary::expand(scope, op, a.into(), b.into()).into();
        match leaf {
            Leaf::Score => self.scores.borrow()[&at],
            Leaf::Query => add(Binary::Add, self.leaves[&leaf], at.0.into()),
            Leaf::Key => add(Binary::Add, self.leaves[&leaf], at.1.into()),
            Leaf::Distance => {
                let query = add(Binary::Add, self.leaves[&Leaf::Query], self.leaves[&Leaf::Offset]);
                add(Binary::Add, add(Binary::Sub, query, self.leaves[&Leaf::Key]), (at.0 - at.1).into())
            }
            _ => self.leaves[&leaf],
        }
    }

    fn unary(&self, scope: &Scope, op: Unary, id: Id, at: Offsets) -> ExpandValue {
        let a = self.value(scope, id, at);
        let inexact = self.graph().depends(id).on(Depends::SCORE);
        match (self.graph().kind(id), op) {
            (Kind::Int, Unary::ToFloat) => {
                opaque::expand(scope, Real::__expand_cast_from::<i32>(scope, a.into())).into()
            }
            (Kind::Int, _) => ops::int_unary::expand(scope, op, a.into()).into(),
            (Kind::Bool, Unary::ToInt) => select::expand::<i32>(scope, a.into(), 1.into(), 0.into()).into(),
            (Kind::Bool, _) => ops::not::expand(scope, a.into()).into(),
            (Kind::Float, Unary::ToInt) => ops::float_to_int::expand(scope, a.into()).into(),
            (Kind::Float, _) if inexact => (self.maths)(scope, op, a.into()).into(),
            // A function may end in a product, which the next sum must not take in.
            (Kind::Float, _) => opaque::expand(scope, ops::float_unary::expand(scope, op, a.into())).into(),
        }
    }

    fn binary(&self, scope: &Scope, op: Binary, left: Id, right: Id, at: Offsets) -> ExpandValue {
        let (a, b) = (self.value(scope, left, at), self.value(scope, right, at));
        let inexact = (self.graph().depends(left) | self.graph().depends(right)).on(Depends::SCORE);
        match self.graph().kind(left) {
            Kind::Int if op.compares() => ops::compare::expand::<i32>(scope, op, a.into(), b.into()).into(),
            Kind::Float if op.compares() => ops::compare::expand::<Real>(scope, op, a.into(), b.into()).into(),
            Kind::Int => ops::int_binary::expand(scope, op, a.into(), b.into()).into(),
            Kind::Float => match op.arithmetic() {
                // An exact division is a subroutine on a GPU, and would run for every score.
                Some(Arithmetic::Div) if inexact => {
                    let inverse = self.unary(scope, Unary::Recip, right, at);
                    contracted::expand(scope, Arithmetic::Mul, a.into(), inverse.into()).into()
                }
                Some(op) if inexact => contracted::expand(scope, op, a.into(), b.into()).into(),
                Some(op) => rounded::expand(scope, op, a.into(), b.into()).into(),
                None => ops::float_binary::expand(scope, op, a.into(), b.into()).into(),
            },
            Kind::Bool => ops::bool_binary::expand(scope, op, a.into(), b.into()).into(),
        }
    }

    fn load_parts(&self, load: Id) -> (usize, &[Id]) {
        match self.graph().node(load) {
            Node::Load { capture, indices, .. } => (*capture, indices),
            other => unreachable!("{other:?} is not a load"),
        }
    }

    fn offset(
        &self,
        scope: &Scope,
        load: Id,
        at: Offsets,
        stride: fn(&Axis) -> NativeExpand<usize>,
    ) -> NativeExpand<usize> {
        let (capture, indices) = self.load_parts(load);
        let mut axes: Vec<_> = indices.iter().zip(&self.bound.captures[capture].axes).collect();
        // The terms that vary least come first, so that the compiler can share their sum.
        axes.sort_by_key(|&(&index, _)| self.graph().depends(index));
        axes.into_iter().fold(0usize.into(), |offset, (&index, axis)| {
            ops::advance::expand(scope, offset, self.value(scope, index, at).into(), axis.last, stride(axis))
        })
    }

    /// The reads of learned tensors by the score rule.
    pub fn learned(&self) -> &[LearnedLoad] {
        &self.bound.learned
    }

    /// Where the gradient of the tensor that `load` reads is summed.
    pub fn gradient(&self, load: Id) -> &BufferExpand {
        &self.bound.captures[self.load_parts(load).0].gradient
    }

    /// The place in [`Self::gradient`] of the element that `load` reads.
    pub fn gradient_offset(&self, scope: &Scope, load: Id, at: Offsets) -> NativeExpand<usize> {
        self.offset(scope, load, at, |axis| axis.gradient_stride)
    }
}

/// `count`, since no difference of two lengths is the lowest integer.
#[cube]
fn unless_impossible(offset: i32, #[comptime] count: u32) -> u32 {
    select(offset == i32::MIN, u32::MAX, count)
}

#[cube]
impl Site {
    /// The rule for one head of one sequence. `offset` is the keys less the queries, and `origin` the
    /// rows of q and of k at which the sequence starts.
    pub fn new<M: Maths>(rule: &RuleArgs, batch: i32, head: i32, offset: i32, origin: (i32, i32)) -> Site {
        intrinsic!(|scope| {
            let site = SiteExpand {
                bound: rule.0.clone(),
                maths: M::__expand_apply,
                leaves: HashMap::new(),
                emitted: RefCell::default(),
                scores: RefCell::default(),
            };
            let site = site.with(scope, Leaf::Batch, batch).with(scope, Leaf::Head, head);
            site.with(scope, Leaf::Offset, offset).with(scope, Leaf::FirstQuery, origin.0).with(
                scope,
                Leaf::FirstKey,
                origin.1,
            )
        })
    }

    /// Fixes the queries or the keys to `count` places, `step` apart, and emits what depends on
    /// nothing else.
    pub fn hoisted(
        &self,
        first: i32,
        #[comptime] keys: bool,
        #[comptime] count: usize,
        #[comptime] step: usize,
    ) -> Site {
        intrinsic!(|scope| {
            let site = self.__expand_at_method(scope, first, keys);
            let offsets = (0..count).map(|index| (index * step) as i32);
            let places: Vec<Offsets> = offsets.map(|offset| if keys { (0, offset) } else { (offset, 0) }).collect();
            site.hoist(scope, if keys { Depends::KEY } else { Depends::QUERY }, &places);
            site
        })
    }

    /// Fixes the first key, or the first query, and forgets what depended on the last.
    pub fn at(&self, first: i32, #[comptime] keys: bool) -> Site {
        intrinsic!(|scope| {
            let (leaf, axis) = if keys { (Leaf::Key, Depends::KEY) } else { (Leaf::Query, Depends::QUERY) };
            let site = self.clone().with(scope, leaf, first);
            let moved = axis | Depends::DISTANCE | Depends::SCORE;
            site.emitted.borrow_mut().retain(|&(id, _), _| !self.graph().depends(id).on(moved));
            site
        })
    }

    /// `count`, but not to the compilers, which would unroll a loop of known length.
    pub fn unknown(&self, #[comptime] count: usize) -> u32 {
        intrinsic!(|scope| unless_impossible::expand(scope, self.leaves[&Leaf::Offset].into(), count as u32))
    }

    /// Emits those sums of the score rule that do not depend on the score, before any of `places` asks for its own.
    pub fn emit_sums(&self, #[comptime] places: Vec<Offsets>) {
        intrinsic!(|scope| for id in self.graph().reachable(self.bound.rule.score) {
            if matches!(self.graph().node(id), Node::Sum(..)) && !self.graph().depends(id).on(Depends::SCORE) {
                self.emit_at(scope, id, &places);
            }
        })
    }

    pub fn has_score(&self) -> comptime_type!(bool) {
        intrinsic!(|_| self.bound.rule.score.is_some())
    }

    pub fn has_slope(&self) -> comptime_type!(bool) {
        intrinsic!(|_| self.bound.slope.is_some())
    }

    /// Whether this kernel adds to the gradient of a tensor that the score rule reads.
    pub fn has_learned(&self) -> comptime_type!(bool) {
        intrinsic!(|_| !self.learned().is_empty())
    }

    pub fn has_keep(&self) -> comptime_type!(bool) {
        intrinsic!(|_| self.bound.rule.keep.is_some())
    }

    pub fn masks_rows_alike(&self) -> comptime_type!(bool) {
        intrinsic!(|_| self.bound.rule.masks_rows_alike())
    }

    pub fn has_sink(&self) -> comptime_type!(bool) {
        intrinsic!(|_| self.bound.rule.sink.is_some())
    }

    /// Whether this kernel adds to the gradient of the sink.
    pub fn sums_sink(&self) -> comptime_type!(bool) {
        intrinsic!(|scope| {
            let sink = self.bound.rule.sink.filter(|_| self.bound.rule.sums_sink_by_score);
            sink.is_some_and(|sink| self.gradient(sink).__expand_is_bound_method(scope))
        })
    }

    pub fn has_dropout(&self) -> comptime_type!(bool) {
        intrinsic!(|_| self.bound.rule.retain.is_some())
    }

    pub fn retains(&self, #[comptime] at: Offsets) -> bool {
        intrinsic!(|scope| self.value(scope, self.bound.rule.retain.expect("dropout"), at).into())
    }

    /// Gives the scaled dot product of a place, which the score rule and its derivatives start from.
    pub fn set_scaled(&self, scaled: Real, #[comptime] at: Offsets) {
        intrinsic!(|scope| {
            self.scores.borrow_mut().insert(at, scaled.read_value(scope).into());
        })
    }

    /// Gives the element that the rule's [pairwise load](super::Rule::pairwise_load) reads at a place.
    pub fn set_bias(&self, bias: Real, #[comptime] at: Offsets) {
        intrinsic!(|scope| {
            let (_, load) = self.bound.rule.pairwise_load().expect("a bias");
            self.emitted.borrow_mut().insert((load, at), bias.read_value(scope).into());
        })
    }

    /// Reads that element.
    pub fn bias(&self, #[comptime] at: Offsets) -> Real {
        intrinsic!(|scope| self.value(scope, self.bound.rule.pairwise_load().expect("a bias").1, at).into())
    }

    /// Adds to its gradient.
    pub fn add_bias_gradient(&self, gradient: Real, #[comptime] at: Offsets) {
        intrinsic!(|scope| {
            let (_, load) = self.bound.rule.pairwise_load().expect("a bias");
            self.gradient(load).__expand_accumulate_method(scope, self.gradient_offset(scope, load, at), gradient);
        })
    }

    /// The score rule, applied to a scaled dot product.
    pub fn score(&self, scaled: Real, #[comptime] at: Offsets) -> Real {
        self.set_scaled(scaled, at);
        intrinsic!(|scope| self.value(scope, self.bound.rule.score.expect("a score rule"), at).into())
    }

    /// The derivative of [`Site::score`], which must have been called for the same place.
    pub fn slope(&self, #[comptime] at: Offsets) -> Real {
        intrinsic!(|scope| self.value(scope, self.bound.slope.expect("a slope"), at).into())
    }

    pub fn keep(&self, #[comptime] at: Offsets) -> bool {
        intrinsic!(|scope| self.value(scope, self.bound.rule.keep.expect("a mask rule"), at).into())
    }

    /// How many of a sequence's `keys` may be read.
    pub fn key_limit(&self, keys: i32) -> i32 {
        intrinsic!(|scope| match self.bound.rule.key_limit {
            Some(limit) => {
                // On a site of its own, since the right side of an `&&` is a branch too.
                let limit = max::expand::<i32>(scope, self.clone().value(scope, limit, (0, 0)).into(), 0.into());
                min::expand::<i32>(scope, limit, keys)
            }
            None => keys,
        })
    }

    pub fn sink(&self) -> Real {
        intrinsic!(|scope| self.value(scope, self.bound.rule.sink.expect("a sink"), (0, 0)).into())
    }

    pub fn add_sink_gradient(&self, gradient: Real) {
        intrinsic!(|scope| {
            let sink = self.bound.rule.sink.expect("a sink");
            self.gradient(sink).__expand_accumulate_method(scope, self.gradient_offset(scope, sink, (0, 0)), gradient);
        })
    }
}
