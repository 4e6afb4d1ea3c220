//! The tensors that go into the two passes, and those that come out.

use super::sequences::Sequences;
use cubecl::{ir::ElemType, zspace::Shape};

/// What is known of a tensor before it has memory.
#[derive(Debug, Clone)]
pub struct Outline {
    /// As in [`Inputs`].
    pub shape: Shape,
    /// The element type.
    pub dtype: ElemType,
}

/// The tensors that both passes read.
#[derive(Debug, Clone)]
pub struct Inputs<T> {
    /// `[batch, heads, queries, head_size]`.
    pub q: T,
    /// `[batch, key_heads, keys, head_size]`.
    pub k: T,
    /// `[batch, key_heads, keys, value_size]`. In a cache it may have more channels, which are not read.
    pub v: T,
    /// The tensors that the rule reads, by capture number.
    pub captures: Vec<T>,
    /// Where the sequences lie. In a cache, k and v have a batch entry for each sequence or page.
    pub sequences: Sequences<T>,
    /// In an FP8 cache, those of each key and its value, `[pages, key_heads, page size, 2]` in f32. An element of k or v
    /// is then the four bytes of as many codes.
    pub scales: Option<T>,
    /// If sequences of a cache share their first keys. `sequences` then has only the keys that follow those.
    pub prefixes: Option<Prefixes<T>>,
}

/// The prefixes that sequences of a cache share. Each is read once, as a sequence that has the queries of them all.
#[derive(Debug, Clone)]
pub struct Prefixes<T> {
    /// For each query, its row among those of the prefixes, or a negative number if it has none.
    pub rows: T,
    /// Where the prefixes lie.
    pub sequences: Sequences<T>,
}

impl<T> Prefixes<T> {
    /// Converts the tensors, in the order of the fields.
    pub fn map<U>(self, mut convert: impl FnMut(T) -> U) -> Prefixes<U> {
        Prefixes { rows: convert(self.rows), sequences: self.sequences.map(convert) }
    }
}

/// The results of the forward pass.
#[derive(Debug, Clone)]
pub struct Outputs<T> {
    /// `[batch, heads, queries, value_size]`, in the memory order of q.
    pub out: T,
    /// The natural log-sum-exp, `[batch, heads, queries]`.
    pub lse: T,
    /// The log-sum-exp in two parts, a row's maximum and the log of its sum, in the engine's own
    /// units. Added into one float, a huge maximum would swallow the sum.
    pub normalizer: T,
}

/// The gradients that reach the op from above.
#[derive(Debug, Clone)]
pub struct Incoming<T> {
    /// Of the output.
    pub out: T,
    /// Of the log-sum-exp, if the loss uses it.
    pub lse: Option<T>,
}

/// The results of the backward pass.
#[derive(Debug, Clone)]
pub struct Gradients<T> {
    /// In the type and memory order of q.
    pub q: T,
    /// In the type and memory order of k.
    pub k: T,
    /// In the type and memory order of v.
    pub v: T,
    /// One for each learned capture, contiguous and of type [`Problem::real`](crate::Problem::real).
    pub captures: Vec<T>,
}

impl<T> Inputs<T> {
    /// The tensors, in the order of the fields.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        let prefixes =
            self.prefixes.iter().flat_map(|shared| [&shared.rows].into_iter().chain(shared.sequences.iter()));
        let others = self.captures.iter().chain(self.sequences.iter()).chain(&self.scales).chain(prefixes);
        [&self.q, &self.k, &self.v].into_iter().chain(others)
    }

    /// Converts the tensors, in the order of [`Self::iter`].
    pub fn map<U>(self, mut convert: impl FnMut(T) -> U) -> Inputs<U> {
        Inputs {
            q: convert(self.q),
            k: convert(self.k),
            v: convert(self.v),
            captures: self.captures.into_iter().map(&mut convert).collect(),
            sequences: self.sequences.map(&mut convert),
            scales: self.scales.map(&mut convert),
            prefixes: self.prefixes.map(|prefixes| prefixes.map(convert)),
        }
    }
}

impl<T> Outputs<T> {
    /// Converts the tensors, in the order of the fields.
    pub fn map<U>(self, mut convert: impl FnMut(T) -> U) -> Outputs<U> {
        Outputs { out: convert(self.out), lse: convert(self.lse), normalizer: convert(self.normalizer) }
    }
}

impl<T> Incoming<T> {
    /// Converts the tensors, in the order of the fields.
    pub fn map<U>(self, mut convert: impl FnMut(T) -> U) -> Incoming<U> {
        Incoming { out: convert(self.out), lse: self.lse.map(convert) }
    }
}
