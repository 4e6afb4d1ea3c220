//! Choosing the Hopper kernels' tiles, from measurements on an H200.

use super::tiles::{BackwardTiles, ForwardTiles, PANEL};
use crate::{
    engine::{
        common::Unfit,
        tensor_core::{BackwardKind, Kernels, Operands, first_that_fits},
    },
    problem::{Hardware, HopperSupport, Problem},
    rule::Rule,
    tile::Format,
};

fn width(operands: Operands) -> usize {
    operands.widest().next_power_of_two().max(PANEL)
}

fn forward(operands: Operands, problem: &Problem, rule: &Rule) -> ForwardTiles {
    let width = width(operands);
    let (groups, keys) = match width {
        // A third warpgroup leaves no registers for what a rule holds.
        64 if !rule.holds_registers() => (3, 128),
        64 | 128 => (2, 128),
        // Block lists need tiles that are made of whole cells.
        _ if rule.keep.is_some() => (2, 64),
        _ => (2, 80),
    };
    // Narrower heads are faster without it. Wider heads, and an output in f32, leave no room for it.
    let has_tma_store = width == 128 && problem.dtype == operands.out().format.dtype();
    ForwardTiles {
        operands,
        width,
        groups,
        keys,
        q_stages: if width < 256 { 2 } else { 1 },
        kv_stages: 2,
        has_tma_store,
    }
}

fn backward(operands: Operands, rule: &Rule, kind: BackwardKind) -> BackwardTiles {
    let width = width(operands);
    let is_light = !rule.has_slope() && !rule.gathers(rule.score) && rule.retain.is_none();
    let (rows, columns) = match (width, kind) {
        (256, _) => (64, 64),
        (64, _) | (_, BackwardKind::Dq) if is_light => (128, 128),
        _ => (128, 64),
    };
    BackwardTiles { operands, kind, width, rows, columns }
}

pub type HopperPlan = Kernels<ForwardTiles, BackwardTiles>;

impl HopperPlan {
    pub fn hopper(problem: &Problem, rule: &Rule, hardware: &Hardware) -> Result<Self, Unfit> {
        let operands = match hardware.hopper {
            _ if problem.is_cached() => Err(Unfit::Cache),
            _ if hardware.capability != Some(90) => Err(Unfit::Device("9.0")),
            HopperSupport::None => Err(Unfit::OldCompiler),
            _ => Operands::of(problem),
        }?;
        if operands.q.format == Format::F32 {
            return Err(Unfit::Tf32);
        }
        let (offered, best) = (hardware.shared_memory, forward(operands, problem, rule));
        let choices = [best, ForwardTiles { has_tma_store: false, ..best }];
        Self::new(problem, first_that_fits(choices, |tiles| tiles.layout().bytes, offered), |kind| {
            first_that_fits([backward(operands, rule, kind)], |tiles| tiles.layout().bytes, offered)
        })
    }
}
