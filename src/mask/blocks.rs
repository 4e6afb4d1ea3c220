//! Masks from lists of blocks.

use super::{Diagonals, Mask};
use crate::{
    AttentionError,
    rule::{Axis, Expression, IntExpr, Lookup, sum},
};
use burn::tensor::{Int, Tensor};

impl Mask {
    /// Keeps, for each block of `size` queries, the blocks of `size` keys that `indices` names. A model may pick them
    /// anew at every step.
    ///
    /// `indices` is `[B, Hq, blocks of queries, picks]`, or its last two or three axes; those of size 1 broadcast, apart from
    /// the last. Entries may come in any order and more than once, and negative ones are unused. Blocks are counted
    /// by [`q`](crate::rule::Position::q) and [`kv`](crate::rule::Position::kv), so in a pack or a cache from the start of
    /// each sequence's queries and keys. Join it with [`causal`](Self::causal) to hide the future within a block.
    ///
    /// Blocks that are multiples of 128 skip the most. Another `size`, or a number of picks past the next power of two, is
    /// another rule to compile.
    ///
    /// ```
    /// # use burn::tensor::{Device, Int, Tensor};
    /// # use burn_flash_attention::*;
    /// # let device = Device::flex();
    /// // Each block sees the first block and itself.
    /// let picks = Tensor::<2, Int>::from_data([[0, -1], [0, 1], [2, 0]], &device);
    /// assert_eq!(Mask::blocks(picks, 4).sparsity([1, 1, 12, 12], &device)?.visible(), 5.0 / 9.0);
    /// # Ok::<(), AttentionError>(())
    /// ```
    pub fn blocks<const D: usize>(indices: Tensor<D, Int>, size: usize) -> Self {
        const { assert!(2 <= D && D <= 4, "the indices of `Mask::blocks` have two to four axes") };
        let mut dims = indices.dims();
        if size == 0 {
            return Self::new(
                Diagonals::ALL,
                None,
                Some(Expression::of(|at| at.kv.lt(0)).with_fault(AttentionError::EmptyBlocks {})),
            );
        }
        // No picks are as one that is unused, which leaves the other axes to be checked.
        let indices = if dims[D - 1] == 0 {
            dims[D - 1] = 1;
            Tensor::full(dims, -1, &indices.device())
        } else {
            indices
        };
        let axes = [Axis::Batch, Axis::Heads, Axis::QueryBlocks(size), Axis::Any];
        let indices = Lookup::shaped(indices, "the indices of `Mask::blocks`", &axes[4 - D..]);
        let size = i32::try_from(size).unwrap_or(i32::MAX);
        Self::keep(|at| {
            let places = [at.batch, at.head, at.q / size].into_iter().skip(4 - D).zip(dims);
            // As in `Lookup::at_pair`, an axis that broadcasts lets the kernels share their tables.
            let places: Vec<IntExpr> = places.map(|(place, len)| if len == 1 { 0.into() } else { place }).collect();
            let pick =
                |number| indices.at(std::array::from_fn::<_, D, _>(|axis| places.get(axis).copied().unwrap_or(number)));
            // A number past the last reads the last again.
            sum(dims[D - 1].next_power_of_two(), |number| pick(number).eq(at.kv / size).select(1.0, 0.0)).gt(0.0)
        })
    }
}
