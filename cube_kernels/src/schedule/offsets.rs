//! Turning lengths and position ids into offsets.

use super::scan::{Reduction, own_range, reduce, scan};
use crate::{
    geometry::Indices,
    launch::{Binding, Buffer, DeviceTensor, Launcher},
};
use cubecl::{ir::IntKind, prelude::*};

#[derive(CubeType, CubeLaunch)]
struct Args {
    source: Indices,
    offsets: Buffer,
    len: i32,
    tokens: i32,
}

#[cube]
fn sum_lengths(args: &Args, #[comptime] units: usize) {
    let (first, end) = own_range(args.len, units);
    let mut own = 0i32;
    for index in first..end {
        own = reduce(own, args.source.within(0i32, index, args.tokens), Reduction::Sum);
    }
    let (before, all) = scan(own, args.len, Reduction::Sum, units);
    let mut offset = before;
    for index in first..end {
        args.offsets.store::<i32>(index as usize, offset);
        offset = reduce(offset, args.source.within(0i32, index, args.tokens), Reduction::Sum);
    }
    if UNIT_POS == 0 {
        args.offsets.store::<i32>(args.len as usize, all);
    }
}

#[cube]
fn is_start(args: &Args, token: i32) -> bool {
    token == 0 || args.source.at(0i32, token) == 0
}

/// There are as many sequences as tokens, of which those that no token starts are empty.
#[cube]
fn find_starts(args: &Args, #[comptime] units: usize) {
    let (first, end) = own_range(args.len, units);
    let mut own = 0i32;
    for token in first..end {
        own += select(is_start(args, token), 1i32, 0i32);
    }
    let (before, all) = scan(own, args.len, Reduction::Sum, units);
    let mut found = 0i32;
    for token in first..end {
        if is_start(args, token) {
            args.offsets.store::<i32>((before + found) as usize, token);
            found += 1;
        }
    }
    for unused in range_stepped(all + UNIT_POS as i32, args.len + 1, comptime!(units as i32)) {
        args.offsets.store::<i32>(unused as usize, args.len);
    }
}

fn convert(
    launcher: &Launcher<'_>,
    name: &'static str,
    body: fn(&Scope, &ArgsExpand, usize),
    source: &DeviceTensor,
    tokens: usize,
) -> DeviceTensor {
    let offsets = launcher.empty(&[source.len() + 1], ElemType::Int(IntKind::I32));
    let (len, tokens) = (source.len() as i32, tokens as i32);
    let args = ArgsLaunch { source: Indices::bind(Some(source)), offsets: Binding::write(&offsets), len, tokens };
    let spec = launcher.scanning(name);
    launcher.launch::<Args, usize>(spec, body, args, spec.units);
    offsets
}

pub(super) fn of_lengths(launcher: &Launcher<'_>, lengths: &DeviceTensor, tokens: usize) -> DeviceTensor {
    convert(launcher, "attention_sum_lengths", sum_lengths::expand, lengths, tokens)
}

pub(super) fn of_positions(launcher: &Launcher<'_>, positions: &DeviceTensor) -> DeviceTensor {
    convert(launcher, "attention_find_starts", find_starts::expand, positions, positions.len())
}
