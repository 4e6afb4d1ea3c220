//! The part of a mask that becomes loop bounds.

/// The longest sequence. Kernels add a position to a band's bound in `i32`.
pub const MAX_LENGTH: usize = 1 << 29;

/// The diagonals that a mask keeps, counted from the one on which the last query meets the last key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Band {
    /// The lowest diagonal.
    pub lowest: i32,
    /// The highest diagonal.
    pub highest: i32,
    /// A further bound on `key - query` itself, which does not move with the lengths.
    pub ceiling: i32,
}

impl Band {
    /// Every diagonal of any problem.
    pub const ALL: Self = Self { lowest: -(MAX_LENGTH as i32), highest: MAX_LENGTH as i32, ceiling: MAX_LENGTH as i32 };

    /// Bounds of any size, clamped to where they stop making a difference.
    pub fn new(lowest: i64, highest: i64, ceiling: i64) -> Self {
        let clamp = |bound: i64| bound.clamp(Self::ALL.lowest.into(), Self::ALL.highest.into()) as i32;
        Self { lowest: clamp(lowest), highest: clamp(highest), ceiling: clamp(ceiling) }
    }

    /// Inclusive bounds on `key - query` in a sequence of these lengths.
    pub fn bounds(self, queries: usize, keys: usize) -> (i32, i32) {
        let offset = keys as i32 - queries as i32;
        (self.lowest + offset, (self.highest + offset).min(self.ceiling))
    }
}
