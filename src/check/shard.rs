//! Where a call lies in a longer sequence.

use super::check_size;
use crate::{AttentionError, param, rule::Expression};
use burn_flash_attention_kernels::{Arrangement, rule::Leaf};

/// The block of a whole sequence's scores that a call has.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Shard {
    pub first_query: i32,
    pub first_key: i32,
    /// The call's keys less its queries.
    surplus: i32,
}

impl Shard {
    /// For a call of so many queries and keys, whose first ones are at `offsets`.
    pub(super) fn new(
        offsets: [usize; 2],
        arrangement: Arrangement,
        [queries, keys]: [usize; 2],
    ) -> Result<Self, AttentionError> {
        if arrangement != Arrangement::Dense {
            return Err(AttentionError::OffsetsOutsideBatch);
        }
        check_size("offset of the queries plus their number", offsets[0].saturating_add(queries))?;
        check_size("offset of the keys plus their number", offsets[1].saturating_add(keys))?;
        Ok(Self { first_query: offsets[0] as i32, first_key: offsets[1] as i32, surplus: keys as i32 - queries as i32 })
    }

    /// What the whole sequence adds to the call's own positions.
    pub(super) fn shifts(self) -> Vec<(Leaf, Expression)> {
        let shifts = [
            (Leaf::Query, self.first_query),
            (Leaf::Key, self.first_key),
            (Leaf::Offset, -self.surplus),
            (Leaf::Distance, self.added_distance()),
        ];
        shifts.map(|(leaf, shift)| (leaf, Expression::of(|_| param(shift)))).into()
    }

    /// A pair's distance in the whole sequence, less what it would be if the call's last query met its last key.
    pub fn added_distance(self) -> i32 {
        self.first_query - self.first_key - self.surplus
    }
}
