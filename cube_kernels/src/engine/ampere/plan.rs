//! Choosing the Ampere kernels' tiles: the first of a list that the device has the shared memory for. The heads of the
//! lists are drawn from measurements on an H100 and an H200.

use super::tiles::{Mainloop, WarpBackward, WarpTiles, Widening};
use crate::{
    engine::{
        common::Unfit,
        tensor_core::{
            BackwardKind, Operands, bias_format, first_that_fits, gains_by_packing, may_pack_gqa, needs_splitting,
            packed_rows,
        },
    },
    geometry::Tiling,
    problem::{Hardware, Problem},
    rule::Rule,
    schedule::Pace,
    tile::Format,
};

/// What the driver takes of a multiprocessor's shared memory for each cube.
const RESERVED_BYTES: usize = 1024;

/// Ever smaller tiles, as warps and columns.
const SHRINKING: [(usize, usize); 6] = [(8, 64), (4, 64), (8, 32), (4, 32), (4, 16), (2, 16)];

/// The most queries, or keys, of a short sequence.
pub const SHORT: usize = 64;

/// A cube of four warps needs a second one beside it to keep a multiprocessor busy.
fn fits_twice(bytes: usize, hardware: &Hardware) -> bool {
    2 * bytes + RESERVED_BYTES <= hardware.shared_memory
}

/// The smallest of 16, 32 and 64 that holds `count`, or else the last.
pub fn fitted(count: usize) -> usize {
    count.next_power_of_two().clamp(16, SHORT)
}

/// If the Ampere engine can take the problem.
pub fn ampere_operands(problem: &Problem, hardware: &Hardware) -> Result<Operands, Unfit> {
    hardware.capability.ok_or(Unfit::Device("8.0 or later"))?;
    Operands::of(problem)
}

impl WarpTiles {
    /// What the choices of a call have in common.
    pub(super) fn plain(problem: &Problem, hardware: &Hardware) -> Result<Self, Unfit> {
        Ok(Self {
            operands: ampere_operands(problem, hardware)?,
            warps: 1,
            strips: 1,
            warps_across: 1,
            columns: 16,
            packs_gqa: false,
            is_split: false,
            swizzles: true,
            pipeline: Mainloop::Alternating,
            rescales_lazily: false,
            bias: None,
            widening: problem.has_fp8_cache.then_some(Widening::InPlace),
        })
    }

    /// For a kernel of some `kind`, or the forward one, that takes `bytes` of shared memory. Registers allow eight warps to
    /// a multiprocessor, and twice as many if their sums are few. A step takes at least one wait for memory.
    fn pace_with(self, bytes: usize, kind: Option<BackwardKind>, hardware: &Hardware) -> Pace {
        let summed = self.strips
            * if kind.is_some() {
                self.operands.k.channels + self.operands.v.channels
            } else {
                self.operands.v.channels
            };
        let by_registers =
            if summed <= 64 || self.columns * self.strips <= 16 && summed <= 128 { 16 } else { 8 } / self.warps;
        let together = ((hardware.shared_memory + RESERVED_BYTES) / (bytes + RESERVED_BYTES)).min(by_registers).max(1);
        let operations = self.operands.operations(self.tiling(false), kind) * self.operands.k.format.size() as f64;
        let by_products = operations / 5e6 * 8.0 / self.warps.min(8) as f64;
        Pace { cubes: hardware.multiprocessors * together, step: by_products.max(1.5) }
    }

    /// Of a forward kernel.
    pub(super) fn pace(self, hardware: &Hardware) -> Pace {
        self.pace_with(self.forward_layout().1, None, hardware)
    }

    /// The rows that the longest sequence needs: those of a head, or with PackGQA those of a group.
    pub fn rows_needed(problem: &Problem) -> usize {
        let is_packed = problem.is_cached() || (problem.is_dense() && problem.queries <= SHORT);
        if is_packed { packed_rows(problem, 2) } else { problem.longest_queries }
    }

    /// The tiles of the forward kernel, from the best to the smallest.
    fn choices(problem: &Problem, rule: &Rule, hardware: &Hardware) -> Result<Vec<Self>, Unfit> {
        let plain @ Self { operands: Operands { v, .. }, .. } = Self::plain(problem, hardware)?;
        let (rows, is_short) = (Self::rows_needed(problem), problem.keys <= 2 * SHORT);
        let (pipeline, bias) =
            (if is_short { Mainloop::Short } else { Mainloop::Alternating }, bias_format(problem, rule));
        let tiles = |warps, strips, columns| {
            let columns = problem.fixed_step().unwrap_or(columns);
            let swizzles = strips == 1 || v.channels > v.format.line();
            let rescales_lazily = strips == 2 && v.channels > 64;
            Self { warps, strips, columns, pipeline, bias, swizzles, rescales_lazily, ..plain }
        };
        let is_light = rule.score.is_none() && !rule.holds_registers();
        // Two strips halve what is read from shared memory for each product.
        let (strips, lines) = match v.channels {
            ..=64 if is_light => (2, 2),
            ..=64 => (2, 1),
            65..=128 if !rule.holds_registers() => (2, 1),
            _ => (1, 1),
        };
        let columns = lines * v.format.line();
        let paired = match rows <= SHORT || is_short {
            true => [fitted(problem.keys).min(columns), 32].map(|columns| tiles(fitted(rows) / 16, 1, columns)),
            false => [tiles(4, strips, columns), tiles(4, strips, columns / strips)],
        };
        let paired = paired.into_iter().filter(|tiles| fits_twice(tiles.forward_layout().1, hardware));
        let alone = SHRINKING.map(|(warps, columns)| tiles(warps, 1, columns));
        Ok(paired.chain(alone).chain([Self { bias: None, ..tiles(2, 1, 16) }]).collect())
    }

    /// For the forward kernel, with one head in a tile.
    pub fn unpacked(problem: &Problem, rule: &Rule, hardware: &Hardware) -> Result<Self, Unfit> {
        first_that_fits(
            Self::choices(problem, rule, hardware)?,
            |tiles| tiles.forward_layout().1,
            hardware.shared_memory,
        )
    }

    /// For the forward kernel.
    pub fn new(problem: &Problem, rule: &Rule, hardware: &Hardware) -> Result<Self, Unfit> {
        let chosen = Self::unpacked(problem, rule, hardware)?;
        let packed = Self { packs_gqa: true, is_split: true, bias: None, ..chosen };
        let is_short = chosen.pipeline == Mainloop::Short;
        let may_pack = problem.is_cached() || may_pack_gqa(problem, rule);
        let is_split = may_pack
            && !is_short
            && (problem.is_cached() || needs_splitting(problem, packed.tiling(false), packed.pace(hardware)));
        let packs_gqa =
            is_split || problem.is_cached() || may_pack && gains_by_packing(problem, chosen.rows(), 2 * chosen.strips);
        Ok(if packs_gqa { Self { is_split, ..packed } } else { chosen })
    }
}

impl WarpBackward {
    pub(super) fn pace(self, hardware: &Hardware) -> Pace {
        self.tiles.pace_with(self.layout().bytes, Some(self.kind), hardware)
    }

    /// The tiles of one `kind` of kernel, from the best to the smallest.
    fn choices(problem: &Problem, rule: &Rule, hardware: &Hardware, kind: BackwardKind) -> Result<Vec<Self>, Unfit> {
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
            stages: if columns <= own { 1 } else { stages },
            has_vector_adds,
        };
        // A unit computes the statistics of one query, and copies three quarters of one's.
        let small = |strips: usize| {
            let most = fitted(columns).min(if is_narrow { 32 } else { 32 * strips });
            [most, most.min(32), 16]
                .into_iter()
                .flat_map(move |own| [2, 1].map(|stages| shape(strips * warps_across, 1, own, stages)))
        };
        if kind == BackwardKind::OneTile {
            let strips = if rows <= SHORT { fitted(rows) / 16 } else { rows.div_ceil(16) };
            let two_strips =
                (is_narrow && strips > 6 && !rule.has_slope()).then(|| shape(4, 2, fitted(columns).min(32), 2));
            let one_strip = small(if strips > 6 { 8 } else { strips }).filter(|shape| shape.tiles.warps <= 8);
            return Ok(two_strips.into_iter().chain(one_strip).collect());
        }
        let small = small(fitted(rows) / 16).filter(|_| rows.min(columns) <= SHORT / 2);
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
