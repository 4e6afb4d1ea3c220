//! Choosing the tiles of the backward kernels, as for the [forward kernel](crate::engine::ampere::plan).

use crate::{
    engine::{
        ampere::{
            plan::{SHORT, SHRINKING, fits_twice, fitted},
            tiles::{WarpBackward, WarpTiles},
        },
        common::Unfit,
        tensor_core::{BackwardKind, Operands, bias_format, first_that_fits, needs_splitting},
    },
    geometry::Tiling,
    problem::{Hardware, Problem},
    rule::Rule,
    schedule::Pace,
    tile::Format,
};

impl WarpBackward {
    pub(super) fn pace(self, hardware: &Hardware) -> Pace {
        self.tiles.pace_with(self.layout().bytes, Some(self.kind), hardware)
    }

    /// The same tiles, and then ever more warps to share them. Five warps or six take as long for a step as eight.
    fn with_more_warps(self) -> impl Iterator<Item = Self> {
        let WarpTiles { warps, warps_across, .. } = self.tiles;
        let across = [1, 2, 4].map(|times| (warps * times, warps_across * times));
        let all = across.into_iter().chain((warps > 4).then_some((warps.max(8), warps_across)));
        all.map(move |(warps, warps_across)| Self { tiles: WarpTiles { warps, warps_across, ..self.tiles }, ..self })
    }

    /// Whether its warps can share out a step of [`BackwardKind::OneTile`] within their registers. Those hold dK and dV, the
    /// next step's O and dO with their addresses, and either the scores or dQ.
    fn fits_one_tile(self, problem: &Problem) -> bool {
        let tiles @ WarpTiles { operands: Operands { k, v, .. }, warps, warps_across, columns, .. } = self.tiles;
        let is_even = [k.channels, v.channels, columns].iter().all(|count| count % (8 * warps_across) == 0);
        let passes = columns.div_ceil(4 * warps);
        let of_deltas = passes * v.channels.div_ceil(64) * 2 * (problem.dtype.size() + v.format.size());
        let of_sums = (k.channels + v.channels) / warps_across / 2;
        is_even
            && warps <= 8
            && passes <= 4
            && of_sums + of_deltas + tiles.dq().result.len.max(tiles.own_columns()) <= 230
    }

    /// The tiles of one `kind` of kernel, from the best to the smallest.
    fn choices(problem: &Problem, rule: &Rule, hardware: &Hardware, kind: BackwardKind) -> Result<Vec<Self>, Unfit> {
        let small_pack = problem.as_small_pack(hardware).filter(|_| kind != BackwardKind::OneTile);
        let (typical, is_small_pack) = (problem.typical(), small_pack.is_some());
        let problem = &small_pack.unwrap_or(*problem);
        let plain @ WarpTiles { operands, .. } = WarpTiles::plain(problem, hardware)?;
        let summed_channels = operands.k.channels + if kind.is_transposed() { operands.v.channels } else { 0 };
        let (warps_across, has_vector_adds) =
            (summed_channels.div_ceil(256), hardware.has_vector_adds() && problem.is_dense());
        let (rows, columns) = Tiling::new(0, 0, kind.is_transposed()).orient(problem.queries, problem.keys);
        // Two strips halve what is read from shared memory for each product. Twice the warps share them, unless heads are narrow.
        let is_narrow = operands.widest() <= operands.k.format.line();
        let shape = |warps, strips, own: usize, stages: usize| Self {
            tiles: WarpTiles {
                warps,
                strips,
                warps_across: warps_across * if is_narrow { 1 } else { strips },
                columns: own,
                ..plain
            },
            kind,
            stages: if columns <= own && !is_small_pack { 1 } else { stages },
            has_vector_adds,
        };
        // A unit computes the statistics of one query, and copies three quarters of one's.
        let small = |strips: usize, most: usize| {
            let most = fitted(columns).min(most).min(if is_narrow { 32 } else { 32 * strips });
            [most, most.min(32), 16]
                .into_iter()
                .flat_map(move |own| [2, 1].map(|stages| shape(strips * warps_across, 1, own, stages)))
        };
        if kind == BackwardKind::OneTile {
            let strips = if rows <= SHORT { fitted(rows) / 16 } else { rows.div_ceil(16) };
            let two_strips =
                (is_narrow && strips > 5 && !rule.has_slope()).then(|| shape(4, 2, fitted(columns).min(32), 2));
            // Two equal steps waste less. Five warps share out the deltas of 32 queries more evenly.
            let most = match columns {
                65..=96 if strips == 5 => 32,
                65..=96 => 48,
                _ => SHORT,
            };
            let one_strip = small(if strips > 6 { 8 } else { strips }, most).flat_map(Self::with_more_warps);
            let one_strip = one_strip.filter(|shape| shape.fits_one_tile(problem));
            return Ok(two_strips.into_iter().chain(one_strip).collect());
        }
        // In a pack, steps start anywhere in a sequence, so short ones want short steps. One long sequence among them
        // would lose by that, unless heads are narrow.
        let has_short_sequences =
            is_small_pack || !problem.is_dense() && typical.keys <= 4 * SHORT && operands.widest() <= 32;
        // Larger tiles would leave much of the device idle.
        let is_few = typical.sequences * problem.heads * typical.keys.div_ceil(2 * SHORT) < hardware.multiprocessors;
        let is_shrunk = has_short_sequences || is_few && problem.keys <= 4 * SHORT;
        let small = small(fitted(rows) / 16, if is_shrunk { 32 } else { SHORT })
            .filter(|_| rows.min(columns) <= SHORT / 2 || is_shrunk);
        let is_light = !rule.has_slope() && (!rule.holds_registers() || operands.widest() <= 32);
        let can_share = kind.is_transposed()
            && operands.k.format.size() == 2
            && [operands.k, operands.v].iter().all(|of| of.channels % (16 * warps_across) == 0);
        let two_strips = match is_narrow {
            true => [2, 1]
                .map(|stages| shape(4, 2, 32, stages))
                .into_iter()
                .find(|paired| is_light && fits_twice(paired.layout().bytes, hardware)),
            false => can_share.then(|| shape(4 * warps_across, 2, 64, warps_across)),
        };
        // With more, wide heads of f32 would spill. For sm_100, ptxas does so sooner.
        let most_columns = match (operands.k.format.size(), operands.widest(), hardware.capability) {
            (4, 129.., _) | (4, 33.., Some(100)) => 32,
            _ => 64,
        };
        let others = SHRINKING
            .into_iter()
            .flat_map(|(warps, columns)| [2, 1].map(|stages| shape(warps, 1, columns.min(most_columns), stages)));
        Ok(small.chain(two_strips).chain(others).collect())
    }

    /// One kernel, whose tiles stay whole.
    pub fn unsplit(problem: &Problem, rule: &Rule, hardware: &Hardware, kind: BackwardKind) -> Result<Self, Unfit> {
        let first = |choices| first_that_fits(choices, |shape: Self| shape.layout().bytes, hardware.shared_memory);
        let plain = first(Self::choices(problem, rule, hardware, kind)?)?;
        // The units must share out a tile of the bias evenly, which is not worth smaller tiles.
        let is_even =
            |format: &Format| plain.tiles.columns * plain.tiles.rows() % (32 * plain.tiles.warps * format.chunk()) == 0;
        let tiles = WarpTiles {
            bias: bias_format(problem, rule).filter(is_even).filter(|_| kind.is_transposed()),
            ..plain.tiles
        };
        first(vec![Self { tiles, ..plain }, Self { tiles, stages: 1, ..plain }, plain])
    }

    /// The kernels of a pass, in the order of their launches.
    pub fn of_pass(problem: &Problem, rule: &Rule, hardware: &Hardware) -> Result<Vec<Self>, Unfit> {
        let kernel = |&kind: &BackwardKind| {
            let mut shape = Self::unsplit(problem, rule, hardware, kind)?;
            shape.tiles.is_split = needs_splitting(problem, shape.tiling(), shape.pace(hardware));
            Ok(shape)
        };
        if problem.is_dense()
            && problem.keys <= 2 * SHORT
            && let Ok(one_tile) = kernel(&BackwardKind::OneTile)
        {
            return Ok(vec![one_tile]);
        }
        BackwardKind::of_pass(problem.is_deterministic).iter().map(kernel).collect()
    }
}
