//! Choosing the Hopper kernels' tiles, from measurements on an H100 and an H200.

use super::tiles::{BackwardTiles, ForwardTiles, GROUP_ROWS, PANEL, SCALED_KEYS, STRIP, width};
use crate::{
    engine::{
        common::Unfit,
        tensor_core::{
            BackwardKind, Operands, bias_format, first_that_fits, gains_by_packing, may_pack_gqa, needs_splitting,
        },
    },
    geometry::Tiling,
    problem::{Hardware, HopperSupport, Lengths, Problem},
    rule::Rule,
    schedule::{Pace, Workload, has_even_items},
    tile::Format,
};

/// Up to this many columns, a sequence is cut into equal steps, which wastes less on the last.
const FITTED_COLUMNS: usize = 640;

/// Whether the rows of k may start within a sector of 32 bytes. TMA is then slower than the products, and it pays for two
/// cubes to share their loads. With other rows, they lose as much by waiting for each other.
fn has_ragged_rows(problem: &Problem) -> bool {
    !problem.head_size.is_multiple_of(16)
}

/// The columns of a step, which are at `most` so many, for a sequence that has `all`.
fn fitted(all: usize, most: usize, problem: &Problem, rule: &Rule) -> usize {
    // Block lists need tiles that are made of whole cells.
    match problem.is_dense() && all <= FITTED_COLUMNS && rule.keep.is_none() {
        true => all.div_ceil(all.div_ceil(most).max(1)).next_multiple_of(16).clamp(48, most),
        false => most,
    }
}

/// With narrow heads, the exponentials take longer than the products.
fn pace(operands: Operands, tiling: Tiling, kind: Option<BackwardKind>, hardware: &Hardware) -> Pace {
    let by_scores = (tiling.rows * tiling.columns) as f64 / 15e3;
    Pace { cubes: hardware.multiprocessors, step: by_scores.max(operands.operations(tiling, kind) / 4.6e6) }
}

/// If the Hopper engine can take the problem.
pub fn hopper_operands(problem: &Problem, hardware: &Hardware) -> Result<Operands, Unfit> {
    let operands = match hardware.hopper {
        _ if hardware.capability != Some(90) => Err(Unfit::Device("9.0")),
        HopperSupport::None => Err(Unfit::OldCompiler),
        _ => Operands::of(problem),
    }?;
    match operands.q.format {
        Format::F32 if problem.is_cached() && !problem.has_fp8_cache => Err(Unfit::F32Cache),
        Format::F32 => Err(Unfit::Tf32),
        _ => Ok(operands),
    }
}

/// The format of the bias, if it can be loaded as tiles. TMA is set up for 16-bit values alone.
fn tma_bias(problem: &Problem, rule: &Rule) -> Option<Format> {
    bias_format(problem, rule).filter(|format| format.size() == 2)
}

/// The keys of a step, from the best to the fewest.
fn step_keys(operands: Operands, problem: &Problem, rule: &Rule) -> [usize; 2] {
    if let Some(keys) = problem.fixed_step().or(operands.has_eight_bits().then_some(SCALED_KEYS)) {
        return [keys; 2];
    }
    let most = match width(operands.v) {
        ..=128 => 128,
        // Block lists need tiles that are made of whole cells, and TMA whole pages.
        _ if rule.keep.is_some() || problem.is_paged => 64,
        192 => 112,
        _ => 80,
    };
    let keys = fitted(problem.keys, most, problem, rule);
    [keys, keys.min(64)]
}

impl ForwardTiles {
    pub(super) fn pace(self, hardware: &Hardware) -> Pace {
        pace(self.operands, self.tiling(), None, hardware)
    }

    pub fn new(problem: &Problem, rule: &Rule, hardware: &Hardware) -> Result<Self, Unfit> {
        let operands = hopper_operands(problem, hardware)?;
        let [keys, fewer_keys] = step_keys(operands, problem, rule);
        // Narrower heads are faster without it. Wider heads, and an output in f32, leave no room for it.
        let has_tma_store = width(operands.v) == 128 && problem.dtype == operands.out().format.dtype();
        let plain = Self {
            operands,
            groups: 2,
            keys,
            q_stages: 2,
            kv_stages: 2,
            has_tma_store,
            packs_gqa: false,
            is_paired: false,
            widens: problem.has_fp8_cache,
            bias: None,
        };
        let packed = Self { packs_gqa: true, ..plain };
        let packs_gqa = problem.is_cached()
            || may_pack_gqa(problem, rule)
                && !operands.has_eight_bits()
                && (gains_by_packing(problem, 2 * GROUP_ROWS, STRIP)
                    || needs_splitting(problem, packed.tiling(), packed.pace(hardware)));
        let mut best = if packs_gqa { packed } else { plain };
        // A third warpgroup leaves no registers for what a rule holds. It is a sixth faster where it has rows.
        let duration = |tiles: Self| Workload::of(problem, tiles.tiling(), tiles.pace(hardware)).duration(1);
        let wide = Self { groups: 3, ..best };
        let fits_third =
            operands.widest() <= PANEL && !rule.holds_registers() && !best.packs_gqa && !operands.has_eight_bits();
        if fits_third && 0.87 * duration(wide) < duration(best) {
            best = wide;
        }
        // The cubes of a pair must take the same steps throughout.
        best.is_paired = has_even_items(problem, rule)
            && !best.packs_gqa
            && best.tiling().counts(problem).0.is_multiple_of(2)
            && has_ragged_rows(problem)
            && !operands.has_eight_bits();
        best.bias = tma_bias(problem, rule);
        let choices = [(keys, best.bias), (fewer_keys, best.bias), (keys, None), (fewer_keys, None)]
            .into_iter()
            .flat_map(|(keys, bias)| {
                let stages = [(2, has_tma_store), (2, false), (1, has_tma_store), (1, false)];
                stages.map(|(q_stages, has_tma_store)| Self { keys, bias, q_stages, has_tma_store, ..best })
            });
        first_that_fits(choices, |tiles| tiles.layout().bytes, hardware.shared_memory)
    }
}

impl BackwardTiles {
    pub(super) fn pace(self, hardware: &Hardware) -> Pace {
        pace(self.operands, self.tiling(), Some(self.kind), hardware)
    }

    /// The kernels of a pass, in the order of their launches.
    pub fn of_pass(problem: &Problem, rule: &Rule, hardware: &Hardware) -> Result<Vec<Self>, Unfit> {
        let operands = hopper_operands(problem, hardware)?;
        let is_light = !rule.has_slope() && !rule.gathers(rule.score) && rule.retain.is_none();
        let summed = width(operands.k) + width(operands.v);
        // Keys of 192 and values of 128 just leave a warpgroup room for 64 keys of its own, if it has no dQ.
        let is_tight = summed == 320 && is_light && rule.keep.is_none();
        // A second kernel for dQ costs two more products, but no accumulator, and its warpgroups need not share rows.
        let elements = problem.batch * problem.heads * problem.queries * width(operands.q);
        let is_bound_by_memory = summed == 256 && problem.is_dense() && problem.keys <= 320 && elements > 1 << 22;
        let is_dq_apart =
            problem.is_deterministic || (is_light && ((320..=384).contains(&summed) || is_bound_by_memory));
        let kernel = |&kind: &BackwardKind| {
            let (rows, columns) = match (summed, kind) {
                (_, BackwardKind::Dq) if is_light && operands.widest() <= 128 => {
                    (128, fitted(problem.keys, 128, problem, rule))
                }
                (..=128, _) if is_light => (128, fitted(problem.queries, 128, problem, rule)),
                (..=256, _) => (128, fitted(problem.queries, 64, problem, rule)),
                (..=384, BackwardKind::Dq) if is_light => (128, 64),
                (_, BackwardKind::Dq) if is_light => (128, 32),
                _ if is_tight => (128, 48),
                _ => (64, 64),
            };
            let whole = Self { operands, kind, rows, columns, row_stages: 1, is_split: false, bias: None };
            let bias = tma_bias(problem, rule).filter(|_| kind.is_transposed());
            let choices = [Self { bias, ..whole }, whole, Self { rows: GROUP_ROWS, columns: 64, ..whole }];
            let whole = first_that_fits(choices, |tiles| tiles.layout().bytes, hardware.shared_memory)?;
            // With few steps, a cube would spend much of its time waiting for the next item's keys.
            let (staged, Lengths { queries, keys, .. }) = (Self { row_stages: 2, ..whole }, problem.typical());
            let has_few_steps = kind.is_transposed() && queries * problem.group() <= 256 && keys > 256;
            let whole = if has_few_steps && staged.layout().bytes <= hardware.shared_memory { staged } else { whole };
            Ok(Self { is_split: needs_splitting(problem, whole.tiling(), whole.pace(hardware)), ..whole })
        };
        BackwardKind::of_pass(is_dq_apart).iter().map(kernel).collect()
    }
}
