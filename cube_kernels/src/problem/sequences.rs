//! Where the sequences of a call lie. flash-attn calls the offsets `cu_seqlens`.

/// The integer tensors that say where the sequences of a call lie.
#[derive(Debug, Clone)]
pub enum Sequences<T> {
    /// Each batch entry is one.
    Dense,
    /// Where each starts in q and in k, and then where the last ends.
    Offsets {
        /// `[sequences + 1]`.
        queries: T,
        /// `[sequences + 1]`.
        keys: T,
    },
    /// The length of each, in q and k alike.
    Lengths(T),
    /// For each token, a number that is zero where a sequence starts.
    Positions(T),
    /// The keys are in a cache.
    Cached {
        /// `[sequences + 1]`. Without them, all sequences have equally many queries.
        query_offsets: Option<T>,
        /// The keys of each, `[sequences]`.
        lengths: T,
        /// The pages of each, `[sequences, pages]`. Without it, each has one batch entry of k and v.
        table: Option<T>,
    },
}

impl<T> Sequences<T> {
    /// The tensors, in the order of the fields.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        let tensors = match self {
            Self::Dense => [None; 3],
            Self::Offsets { queries, keys } => [Some(queries), Some(keys), None],
            Self::Lengths(tensor) | Self::Positions(tensor) => [Some(tensor), None, None],
            Self::Cached { query_offsets, lengths, table } => [query_offsets.as_ref(), Some(lengths), table.as_ref()],
        };
        tensors.into_iter().flatten()
    }

    /// Converts the tensors, in the order of [`Self::iter`].
    pub fn map<U>(self, mut convert: impl FnMut(T) -> U) -> Sequences<U> {
        match self {
            Self::Dense => Sequences::Dense,
            Self::Offsets { queries, keys } => Sequences::Offsets { queries: convert(queries), keys: convert(keys) },
            Self::Lengths(lengths) => Sequences::Lengths(convert(lengths)),
            Self::Positions(positions) => Sequences::Positions(convert(positions)),
            Self::Cached { query_offsets, lengths, table } => Sequences::Cached {
                query_offsets: query_offsets.map(&mut convert),
                lengths: convert(lengths),
                table: table.map(convert),
            },
        }
    }
}
