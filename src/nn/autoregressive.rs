//! Decoding in the manner of Burn's modules: each call is given the whole sequence so far, and computes its new rows.

use super::heads::Heads;
use crate::Attention;
use burn::tensor::Tensor;

/// The outputs so far, `[B, S, channels]`.
#[derive(Debug, Clone, Default)]
pub(super) struct Outputs(Option<Tensor<3>>);

impl Outputs {
    /// The outputs for all of `whole`. `compute` gets the rows that are new, the position of the first, and the `keys`
    /// to add to. If it refuses its input, those stay as they were.
    #[track_caller]
    pub fn extend<K: Clone>(
        &mut self,
        whole: Tensor<3>,
        keys: &mut K,
        compute: impl FnOnce(Tensor<3>, usize, &mut K) -> Tensor<3>,
    ) -> Tensor<3> {
        let (first, mut grown) = (self.0.as_ref().map_or(0, |held| held.dims()[1]), keys.clone());
        let new = compute(after(whole, self.0.as_ref().map(|held| [held.dims()[0], first])), first, &mut grown);
        *keys = grown;
        self.0.insert(joined(self.0.clone(), new, 1)).clone()
    }
}

/// k and v so far.
#[derive(Debug, Clone, Default)]
pub(super) struct Keys(Option<[Tensor<4>; 2]>);

impl Keys {
    /// Adds those of the rows of `whole` that are new.
    #[track_caller]
    pub fn extend(&mut self, heads: &Heads<'_>, whole: [Tensor<3>; 2]) -> [Tensor<4>; 2] {
        let held = self.0.as_ref().map(|[k, _]| [k.dims()[0], k.dims()[2]]);
        self.push(heads, whole.map(|whole| after(whole, held)))
    }

    #[track_caller]
    pub fn push(&mut self, heads: &Heads<'_>, new: [Tensor<3>; 2]) -> [Tensor<4>; 2] {
        let [k, v] = heads.keys(new);
        let (held_k, held_v) = self.0.take().map(Into::into).unzip();
        self.0.insert([joined(held_k, k, 2), joined(held_v, v, 2)]).clone()
    }

    /// For cross attention, which projects the `context` of its first call and keeps that.
    #[track_caller]
    pub fn fixed(&mut self, heads: &Heads<'_>, context: [Tensor<3>; 2]) -> [Tensor<4>; 2] {
        let [batch, length, _] = context[0].dims();
        let keys = self.0.get_or_insert_with(|| heads.keys(context)).clone();
        let [held_batch, _, held_length, _] = keys[0].dims();
        assert!(
            [batch, length] == [held_batch, held_length],
            "the cache holds a context of {held_batch} x {held_length} tokens, and this one has {batch} x {length}; start a new cache"
        );
        keys
    }
}

/// `attention` for the queries from `first` on. Its masks and rules stay those of the whole sequence.
pub(super) fn from_row(attention: &Attention, first: usize) -> Attention {
    let [first_query, first_key] = attention.position_offsets.unwrap_or_default();
    attention.clone().position_offsets(first_query.saturating_add(first), first_key)
}

/// The rows that a cache lacks, if it holds so many sequences and rows.
#[track_caller]
fn after(whole: Tensor<3>, held: Option<[usize; 2]>) -> Tensor<3> {
    let (Some([sequences, rows]), [batch, length, _]) = (held, whole.dims()) else { return whole };
    assert!(
        batch == sequences && length > rows,
        "the cache holds {sequences} x {rows} tokens, and the input has {batch} x {length}; pass the same sequences with their new tokens at the end, or start a new cache"
    );
    whole.narrow(1, rows, length - rows)
}

fn joined<const D: usize>(held: Option<Tensor<D>>, new: Tensor<D>, axis: usize) -> Tensor<D> {
    match held {
        Some(held) => Tensor::cat(vec![held, new], axis),
        None => new,
    }
}
