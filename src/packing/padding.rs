//! Moving between a padded batch and a pack, in plain Burn ops that read nothing back to the host.

use super::Packing;
use crate::count::count_to;
use burn::tensor::{Bool, DType, Int, Shape, Tensor, kind::Numeric};
use burn_flash_attention_kernels::Sequences;

type Ints = Tensor<1, Int>;

/// Where each token of a pack lies.
struct Places {
    sequence: Ints,
    position: Ints,
    is_outside: Tensor<1, Bool>,
}

impl Packing {
    /// Gathers the sequences of a padded batch, `[B, S, ..]`, into a pack of `tokens` rows, `[tokens, ..]`.
    /// Rows that no sequence fills are zeros. It is differentiable.
    ///
    /// `tokens` must be at least the sum of the lengths; `B * S` always is. A [`cross`](Self::cross)
    /// packing packs its queries.
    ///
    /// # Panics
    ///
    /// If the result does not have one axis fewer, or `B` is not the number of sequences. Only the device knows that of
    /// [`position_ids`](Self::position_ids), so there any sequences past `B` are left out.
    #[track_caller]
    pub fn pack<const PACKED: usize, const PADDED: usize, K: Numeric>(
        &self,
        padded: Tensor<PADDED, K>,
        tokens: usize,
    ) -> Tensor<PACKED, K> {
        assert_eq!(PACKED + 1, PADDED, "pack: a pack has one axis fewer than its padded batch");
        let dims = padded.dims();
        let (batch, length) = (dims[0], dims[1]);
        self.assert_fits("pack", batch, tokens);
        assert_indexable("pack", batch.saturating_mul(length));
        let shape = |rows: usize| Shape::from([&[rows], &dims[2..]].concat());
        if tokens == 0 || dims.contains(&0) {
            return Tensor::zeros(shape(tokens), (&padded.device(), padded.dtype()));
        }
        let Places { sequence, position, is_outside } = self.places(tokens);
        let is_missing = is_outside.bool_or(position.clone().greater_equal_elem(length as i32));
        let is_missing = is_missing.bool_or(sequence.clone().greater_equal_elem(batch as i32));
        take(padded.reshape(shape(batch * length)), sequence * length as i32 + position, is_missing)
    }

    /// Spreads a pack, `[tokens, ..]`, over a batch of `[B, S, ..]` that is padded with zeros. Sequences
    /// are cut at `S`. It is differentiable.
    ///
    /// # Panics
    ///
    /// If the result does not have one axis more, or `B` is not the number of sequences. Only the device knows that of
    /// [`position_ids`](Self::position_ids), so there any sequences past `B` are left out.
    #[track_caller]
    pub fn unpack<const PADDED: usize, const PACKED: usize, K: Numeric>(
        &self,
        packed: Tensor<PACKED, K>,
        [batch, length]: [usize; 2],
    ) -> Tensor<PADDED, K> {
        assert_eq!(PACKED + 1, PADDED, "unpack: a padded batch has one axis more than its pack");
        let dims = packed.dims();
        self.assert_fits("unpack", batch, dims[0]);
        assert_indexable("unpack", batch.saturating_mul(length));
        let shape = Shape::from([&[batch, length], &dims[1..]].concat());
        if shape.num_elements() == 0 || dims[0] == 0 {
            return Tensor::zeros(shape, (&packed.device(), packed.dtype()));
        }
        let offsets = self.mended_offsets(dims[0], batch);
        let [starts, ends] =
            [0, 1].map(|first| offsets.clone().narrow(0, first, batch).reshape([batch, 1]).expand([batch, length]));
        let rows = starts + count_to(length, &offsets.device()).reshape([1, length]);
        let is_missing = rows.clone().greater_equal(ends);
        take(packed, rows.flatten(0, 1), is_missing.flatten(0, 1)).reshape(shape)
    }

    /// Each token's row in its sequence, as rotary or learned positions need it, and 0 outside every
    /// sequence. A [`cross`](Self::cross) packing gives those of its queries.
    ///
    /// # Panics
    ///
    /// If `tokens` is beyond the range of `i32`, or the packing has no offset at all.
    #[track_caller]
    pub fn positions(&self, tokens: usize) -> Tensor<1, Int> {
        assert_indexable("positions", tokens);
        match &self.placement.sequences {
            Sequences::Positions(ids) => Tensor::from_dispatch(ids.clone()),
            _ if tokens == 0 => Tensor::zeros([0], (&self.source().device(), DType::I32)),
            sequences => {
                crate::check::check_packed_shapes(tokens, sequences)
                    .unwrap_or_else(|error| panic!("positions: {error}"));
                let Places { position, is_outside, .. } = self.places(tokens);
                position.mask_fill(is_outside, 0)
            }
        }
    }

    fn source(&self) -> Ints {
        Tensor::from_dispatch(self.placement.sequences.iter().next().expect("a packing has a tensor").clone())
    }

    #[track_caller]
    fn assert_fits(&self, call: &str, batch: usize, tokens: usize) {
        assert_indexable(call, tokens);
        match crate::check::check_packed_shapes(tokens, &self.placement.sequences) {
            Err(error) => panic!("{call}: {error}"),
            Ok(sequences) => assert!(
                sequences == batch || !self.placement.is_counted(),
                "{call}: the padded batch has {batch} entries, but the packing has {sequences} sequences"
            ),
        }
    }

    /// The offsets that the kernels would use. Position ids give those of their first `sequences`.
    fn mended_offsets(&self, tokens: usize, sequences: usize) -> Ints {
        let source = self.source();
        let zero = || Ints::zeros([1], (&source.device(), DType::I32));
        let within = |values: Ints| {
            let wide = if values.dtype().size() < 4 { values.cast(DType::I32) } else { values };
            wide.clamp(0, tokens as i32).cast(DType::I32)
        };
        match &self.placement.sequences {
            Sequences::Positions(_) => {
                let is_start = source.clone().equal_elem(0).bool_or(count_to(tokens, &source.device()).equal_elem(0));
                count_up_to(is_start.int().cast(DType::I32).cumsum(0), count_to(sequences + 1, &source.device()))
            }
            Sequences::Lengths(_) if source.dims() == [0] => zero(),
            Sequences::Lengths(_) => within(Tensor::cat(vec![zero(), within(source.clone())], 0).cumsum(0)).cummax(0),
            _ => within(source.clone()).cummax(0),
        }
    }

    fn places(&self, tokens: usize) -> Places {
        let offsets = self.mended_offsets(tokens, tokens);
        let (rows, last) = (count_to(tokens, &offsets.device()), offsets.dims()[0] as i32 - 1);
        let started = count_up_to(offsets.clone(), rows.clone());
        let is_outside = started.clone().equal_elem(0).bool_or(started.clone().greater_elem(last));
        let sequence = (started - 1i32).clamp_min(0);
        Places { position: rows - offsets.select(0, sequence.clone()), sequence, is_outside }
    }
}

/// Rows are counted in `i32`.
#[track_caller]
fn assert_indexable(call: &str, rows: usize) {
    assert!(i32::try_from(rows).is_ok(), "{call}: {rows} rows are above the limit of {}; split the batch", i32::MAX);
}

/// For each of `values`, how many of `sorted` are no larger, by binary search.
fn count_up_to(sorted: Ints, values: Ints) -> Ints {
    let len = sorted.dims()[0] as i32;
    (0..=len.ilog2()).rev().fold(values.zeros_like(), |count, bit| {
        let more = (count.clone() + (1i32 << bit)).clamp_max(len);
        let fits = sorted.clone().select(0, more.clone() - 1i32).lower_equal(values.clone());
        count.mask_where(fits, more)
    })
}

/// The `rows` of `source`, and zeros where one `is_missing`, whatever its number and whatever it holds.
fn take<const D: usize, K: Numeric>(source: Tensor<D, K>, rows: Ints, is_missing: Tensor<1, Bool>) -> Tensor<D, K> {
    let taken = source.select(0, rows.mask_fill(is_missing.clone(), 0));
    let column: [usize; D] = std::array::from_fn(|axis| if axis == 0 { taken.dims()[0] } else { 1 });
    let is_missing = is_missing.reshape(column).expand(taken.dims());
    taken.mask_fill(is_missing, 0)
}
