//! Choosing the tiles for wide heads.

use super::tiles::{WIDE_ROWS, WideKind, WideTiles};
use crate::{
    engine::{
        ampere::ampere_operands,
        common::Unfit,
        hopper::hopper_operands,
        tensor_core::{can_pair_heads, first_that_fits, gains_by_packing, may_pack_gqa, needs_splitting},
    },
    problem::{Hardware, Problem},
    rule::Rule,
    schedule::Pace,
};

impl WideTiles {
    /// With as many stages as fit.
    fn new(
        problem: &Problem,
        rule: &Rule,
        hardware: &Hardware,
        kind: WideKind,
        is_hopper: bool,
    ) -> Result<Self, Unfit> {
        let operands = if is_hopper { hopper_operands(problem, hardware) } else { ampere_operands(problem, hardware) }?;
        let (packs_gqa, is_split, has_values_in_keys) = (false, false, false);
        let plain = Self {
            operands,
            kind,
            is_hopper,
            columns: WIDE_ROWS,
            stages: 0,
            held_panels: 0,
            has_leader: false,
            packs_gqa,
            slot_heads: 1,
            is_split,
            has_values_in_keys,
            widens: problem.has_fp8_cache,
        };
        // Shared memory limits S, whose products read the rows anew for each half of the columns. So spare registers go to
        // more columns, or else to the rows. A latent cache needs its stages for a step and the next.
        let has_registers =
            is_hopper && plain.scored_sides() == 1 && plain.own_channels() <= 256 && !rule.holds_registers();
        let more_columns = (has_registers && !problem.is_cached()).then_some(Self { columns: 2 * WIDE_ROWS, ..plain });
        let has_leader = has_registers && kind == WideKind::Out;
        let most_held = if has_registers && !plain.widens { 3 - usize::from(has_leader) } else { 0 };
        let plain = Self { has_leader, held_panels: (operands.q.channels / plain.line()).min(most_held), ..plain };
        // Ampere's loads run ahead by no more than a step.
        let most = if is_hopper { 2 * plain.chunks().len() } else { plain.chunks().len().min(5) };
        let staged = |tiles: Self, fewest: usize| (fewest..=most).rev().map(move |stages| Self { stages, ..tiles });
        let choices = more_columns.into_iter().flat_map(|tiles| staged(tiles, 4)).chain(staged(plain, 2));
        first_that_fits(choices, |tiles| tiles.layout().bytes, hardware.shared_memory)
    }

    pub(super) fn pace(self, hardware: &Hardware) -> Pace {
        let channels: usize =
            (0..self.scored_sides()).chain([self.summed_side()]).map(|side| self.channels(side)).sum();
        let operations = 2 * WIDE_ROWS * self.columns * channels * self.operands.k.format.size();
        Pace { cubes: hardware.multiprocessors, step: operations as f64 / if self.is_hopper { 8e6 } else { 3e6 } }
    }

    pub fn of_forward(problem: &Problem, rule: &Rule, hardware: &Hardware, is_hopper: bool) -> Result<Self, Unfit> {
        let plain = Self::new(problem, rule, hardware, WideKind::Out, is_hopper)?;
        if problem.fixed_step().is_some() {
            return Err(Unfit::InvariantWindow);
        }
        let pairs_heads = problem.group() > WIDE_ROWS / 2 && can_pair_heads(problem, rule);
        let packed = Self { packs_gqa: true, slot_heads: if pairs_heads { 2 } else { 1 }, is_split: true, ..plain };
        let packs_gqa = problem.is_cached()
            || may_pack_gqa(problem, rule)
                && (gains_by_packing(problem, WIDE_ROWS, 2 / packed.slot_heads)
                    || needs_splitting(problem, packed.tiling(), packed.pace(hardware)));
        Ok(if packs_gqa { packed } else { plain })
    }

    /// The kernels of a backward pass, in the order of their launches.
    pub fn of_backward(
        problem: &Problem,
        rule: &Rule,
        hardware: &Hardware,
        is_hopper: bool,
    ) -> Result<Vec<Self>, Unfit> {
        let kernel = |kind| {
            let whole = Self::new(problem, rule, hardware, kind, is_hopper)?;
            Ok(Self { is_split: needs_splitting(problem, whole.tiling(), whole.pace(hardware)), ..whole })
        };
        [WideKind::Dk, WideKind::Dv, WideKind::Dq].into_iter().map(kernel).collect()
    }

    /// The same forward kernel for values that lie in the keys, if the ring can hold a step's.
    pub(super) fn with_values_in_keys(self) -> Self {
        let shared = Self { has_values_in_keys: true, ..self };
        if self.is_hopper && self.stages >= shared.summed().len() { shared } else { self }
    }
}
