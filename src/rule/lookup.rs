//! Reading tensors from inside a rule.

use super::{
    BoolExpr, FloatExpr, IntExpr, Position,
    scalar::{Scalar, Sealed},
    trace::record,
};
use crate::AttentionError;
use burn::{
    backend::{DispatchTensor, TensorMetadata},
    tensor::{Bool, Float, Int, Tensor, kind::Basic},
};
use burn_flash_attention_kernels::rule::{Node, Part};
use std::{marker::PhantomData, sync::Arc};

/// The size of a call that an axis of a built-in's tensor must have.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Axis {
    Batch,
    Heads,
    Queries,
    /// The blocks of so many queries.
    QueryBlocks(usize),
    Keys,
    /// The keys, of which the queries are the last. It does not broadcast.
    Tokens,
    /// Any size will do.
    Any,
}

/// A tensor that a rule reads.
#[derive(Debug)]
pub(crate) struct Capture {
    pub tensor: DispatchTensor,
    /// What errors call it.
    pub name: &'static str,
    /// Empty if any shape will do.
    pub axes: Vec<Axis>,
}

/// The kinds of tensor that a rule can read: [`Float`], [`Int`] and [`Bool`].
pub trait Element: Basic + Sealed {
    /// What an element becomes.
    type Expr: Scalar;
    #[doc(hidden)]
    const PART: Part;
}

macro_rules! element {
    ($($kind:ident $expr:ident),*) => {$(
        impl Sealed for $kind {}
        impl Element for $kind {
            type Expr = $expr;
            const PART: Part = Part::$kind;
        }
    )*};
}

element!(Float FloatExpr, Int IntExpr, Bool BoolExpr);

/// One index for each axis of a tensor: a single integer, or a tuple or an array of them.
pub trait Indices {
    #[doc(hidden)]
    fn into_list(self) -> Vec<IntExpr>;
}

impl<T: Into<IntExpr>> Indices for T {
    fn into_list(self) -> Vec<IntExpr> {
        vec![self.into()]
    }
}

impl<T: Into<IntExpr>, const N: usize> Indices for [T; N] {
    fn into_list(self) -> Vec<IntExpr> {
        self.map(Into::into).into()
    }
}

macro_rules! tuples {
    ($(($($index:ident $field:tt),*))*) => {$(
        impl<$($index: Into<IntExpr>),*> Indices for ($($index,)*) {
            fn into_list(self) -> Vec<IntExpr> {
                vec![$(self.$field.into()),*]
            }
        }
    )*};
}

tuples!((A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4) (A 0, B 1, C 2, D 3, E 4, F 5));

/// A tensor that rules can read. See [`lookup`].
#[derive(Debug)]
pub struct Lookup<K = Float> {
    capture: Arc<Capture>,
    kind: PhantomData<K>,
}

impl<K> Clone for Lookup<K> {
    fn clone(&self) -> Self {
        Self { capture: self.capture.clone(), kind: PhantomData }
    }
}

/// Lets rules read a float, int or bool tensor of any rank and strides, without a copy.
///
/// If a score rule reads a float tensor that requires a gradient, it gets one.
pub fn lookup<const D: usize, K: Element>(tensor: Tensor<D, K>) -> Lookup<K> {
    Lookup::shaped(tensor, "a tensor that a rule captures", &[])
}

impl Capture {
    /// Whether it is a float tensor that a gradient would flow to.
    pub fn is_tracked(&self) -> bool {
        self.tensor.dtype().is_float() && Tensor::<1>::from_dispatch(self.tensor.clone()).is_tracked()
    }
}

impl<K: Element> Lookup<K> {
    /// The element at `indices`, one for each axis. An index out of range is clamped, so an axis of
    /// size 1 broadcasts. An integer too large for `i32` saturates.
    pub fn at(&self, indices: impl Indices) -> K::Expr {
        self.load(K::PART, indices.into_list())
    }

    pub(crate) fn shaped<const D: usize>(tensor: Tensor<D, K>, name: &'static str, axes: &[Axis]) -> Self {
        Self {
            capture: Arc::new(Capture { tensor: tensor.into_dispatch(), name, axes: axes.to_vec() }),
            kind: PhantomData,
        }
    }

    /// A tensor with an element for each score.
    pub(crate) fn pairwise(tensor: Tensor<4, K>, name: &'static str) -> Self {
        Self::shaped(tensor, name, &[Axis::Batch, Axis::Heads, Axis::Queries, Axis::Keys])
    }

    /// Reads a [`pairwise`](Self::pairwise) tensor. Clamping would broadcast too, but would hide from
    /// the kernel that it can share loads, sums of gradients and tile tables.
    pub(crate) fn at_pair(&self, at: Position) -> K::Expr {
        let shape = self.capture.tensor.shape();
        let places = [at.batch, at.head, at.q, at.kv].into_iter().enumerate();
        self.load(
            K::PART,
            places.map(|(axis, place)| if axis > 0 && shape[axis] == 1 { 0.into() } else { place }).collect(),
        )
    }

    fn load<T: Scalar>(&self, part: Part, indices: Vec<IntExpr>) -> T {
        record(|recording| {
            let shape = self.capture.tensor.shape().to_vec();
            if indices.len() != shape.len() {
                recording.builder.report(AttentionError::IndexCount { shape, indices: indices.len() });
            }
            let indices = indices.into_iter().map(|index| recording.id(index)).collect();
            let capture = recording.builder.capture(&self.capture);
            recording.builder.add(Node::Load { capture, part, indices })
        })
    }
}

impl Lookup<Int> {
    /// Whether two elements are equal in all their bits.
    pub(crate) fn same(&self, a: impl Indices, b: impl Indices) -> BoolExpr {
        let (a, b) = (a.into_list(), b.into_list());
        let equal = |part| self.load::<IntExpr>(part, a.clone()).eq(self.load::<IntExpr>(part, b.clone()));
        equal(Part::LowBits) & equal(Part::HighBits)
    }
}
