//! The launches that round q, k and v to eight bits, before a forward pass at [`Precision::Fp8`].
//!
//! Each row of q and k is rotated by a Hadamard matrix with fixed random signs. That keeps their dot products, and spreads
//! an outlier over all channels. The values of a row are then of one size, so integers with a scale for the row hold
//! them with two more bits than e4m3 would. The keys that one lane meets in a step share their scale if they are of about one
//! size, which makes the step faster. v cannot be rotated for free, so it takes e4m3, with a scale for each panel of a step.

use crate::{
    algorithm::Lanes,
    engine::{
        hopper::tiles::{HEADROOM, PANEL, SCALE_WORDS, SCALED_KEYS},
        tensor_core::{Operands, Warp, lane, readable},
    },
    geometry::{Job, KernelParams},
    launch::{Binding, Buffer, DeviceTensor, Real, Spec, View, real},
    problem::LARGEST_E4M3,
    tile::{Format, OCTET, Registers, ptx},
};
use cubecl::prelude::*;

/// The lanes that share a row of q or k.
const ROW_LANES: usize = 4;

/// Keys share a scale if none is smaller than this part of the largest. Those then keep as many bits as in e4m3.
const LEAST_SHARE: f64 = 0.25;

/// Of a cube of either kernel.
const UNITS: usize = 128;

/// Those of q are `[batch, heads, queries, 1]`, and those of k and v `[batch, key heads, steps, ..]`. k has one for each key,
/// and then for each of the four lanes of a row the one that its keys share, or zero. v has one for each panel, which also takes
/// the [`HEADROOM`] out of the weights.
#[derive(CubeType, CubeLaunch)]
pub(super) struct Scales {
    pub q: View,
    pub k: View,
    pub v: View,
}

#[derive(CubeType, CubeLaunch)]
struct Args {
    params: KernelParams,
    source: View,
    /// These two are contiguous.
    codes: Buffer,
    scales: Buffer,
    heads: u32,
    /// Of one head: those of the source, and those with its padding.
    rows: i32,
    padded_rows: u32,
    all_rows: usize,
}

/// Starts to load octet number `nth` of the unit's into `loaded`. A row that does not `exist` is zeros.
#[cube]
fn load_own(
    source: &View,
    row: u64,
    exists: bool,
    channel: u32,
    #[comptime] nth: usize,
    #[comptime] loaded: Registers,
) {
    let size = source.size();
    let into = comptime!(loaded.chunk(nth, OCTET * size / 4));
    source.load_octet(exists && source.has(channel), row + channel as u64 * comptime!(size as u64), into);
}

#[cube]
fn loaded_value(source: &View, #[comptime] loaded: Registers, #[comptime] nth: usize, #[comptime] i: usize) -> Real {
    let size = source.size();
    source.value(comptime!(loaded.chunk(nth, OCTET * size / 4)), i)
}

/// Where one product of the rotation leaves its results.
fn rotated() -> Registers {
    Registers::new("rotated", 4)
}

/// Word number `word` of the unit's loaded channels, in a 16-bit `format`, with fixed random signs. Without those, an offset
/// that all channels share would gather in one.
#[cube]
fn signed_word(
    source: &View,
    #[comptime] loaded: Registers,
    #[comptime] word: usize,
    #[comptime] format: Format,
) -> u32 {
    let (size, signs) = (source.size(), comptime!((0x9e37_79b9_7f4a_7c15u64 >> (2 * word)) as u32));
    let bits = if comptime!(size == 2) {
        ptx::get::<u32>(loaded, word)
    } else {
        ptx::pack(
            ptx::get::<Real>(loaded, comptime!(2 * word)),
            ptx::get::<Real>(loaded, comptime!(2 * word + 1)),
            format,
        )
    };
    bits ^ comptime!((signs & 1) << 15 | (signs & 2) << 30)
}

/// The lane's two terms from number `first` on of its `column` of the Hadamard matrix of 16.
#[cube]
fn hadamard_word(first: u32, column: u32, #[comptime] format: Format) -> u32 {
    let low = select((first & column).count_ones() % 2 == 0, real(1.0), real(-1.0));
    ptx::pack(low, select(column % 2 == 0, low, -low), format)
}

/// The Walsh-Hadamard transform of a row, without its factor. Each lane has loaded `len` channels, and gets as many.
///
/// A tensor core takes the four stages that include those between lanes, for which f32 is rounded to bf16.
#[cube]
fn hadamard(source: &View, #[comptime] loaded: Registers, #[comptime] len: usize) -> Array<Real> {
    let packing = source.packing();
    let (format, first) = (comptime!(packing.unwrap_or(Format::Bf16)), lane() % 4 * 2);
    let mut values = Array::<Real>::new(len);
    #[unroll]
    for product in 0..comptime!(len / 4) {
        let mut words = Sequence::<u32>::new();
        #[unroll]
        for word in 0..4usize {
            words.push(signed_word(source, loaded, comptime!(product / 2 * 4 + word), format));
        }
        let column = lane() / 4 + comptime!(product as u32 % 2 * 8);
        let matrix = (hadamard_word(first, column, format), hadamard_word(first + 8, column, format));
        ptx::mma_words(comptime!(rotated()), &words, matrix, format);
        #[unroll]
        for i in 0..4usize {
            values[comptime!(4 * product + i)] = ptx::get::<Real>(comptime!(rotated()), i);
        }
    }
    // The products have done the stages of bits 0 and 2 of an index.
    #[unroll]
    for later in 2..comptime!(len.ilog2() as usize) {
        let stage = comptime!(if later == 2 { 1 } else { later });
        #[unroll]
        for pair in 0..comptime!(len / 2) {
            let low = comptime!((pair >> stage << (stage + 1)) + pair % (1 << stage));
            let high = comptime!(low + (1 << stage));
            let (sum, difference) = (values[low] + values[high], values[low] - values[high]);
            values[low] = sum;
            values[high] = difference;
        }
    }
    values
}

/// Rows of q or k, which come to so many channels. Their order within a row is free, since both have the same. If they
/// are keys, a cube has those that one lane meets in a step: a pair of every eight.
#[cube]
fn rotate_rows(args: &Args, #[comptime] config: (usize, bool)) {
    let (channels, are_keys) = (comptime!(config.0), comptime!(config.1));
    let (len, loaded) = (comptime!(channels / ROW_LANES), comptime!(Registers::new("loaded", channels / ROW_LANES)));
    ptx::declare(comptime!(vec![loaded, rotated()]));
    let (nth, own) = (UNIT_POS as usize / ROW_LANES, lane() % comptime!(ROW_LANES as u32));
    let (step, pair) = (CUBE_POS / 4, CUBE_POS % 4);
    let line = if are_keys { step * SCALED_KEYS + nth / 2 * 8 + pair * 2 + nth % 2 } else { ABSOLUTE_POS / ROW_LANES };
    let (matrix, row) = ((line / args.padded_rows as usize) as u32, (line % args.padded_rows as usize) as i32);
    let from = args.source.address((matrix / args.heads) as i32, (matrix % args.heads) as i32, row, 0u32);
    #[unroll]
    for nth in 0..comptime!(len / OCTET) {
        let channel = (own + comptime!((nth * ROW_LANES) as u32)) * comptime!(OCTET as u32);
        load_own(&args.source, from, line < args.all_rows && row < args.rows, channel, nth, loaded);
    }
    let values = hadamard(&args.source, loaded, len);
    let mut largest = real(0.0);
    #[unroll]
    for i in 0..len {
        largest = max(largest, values[i].abs());
    }
    // Every channel of the result has a share of every channel of the source, so the first shows a NaN or an infinity.
    let top = <Warp as Lanes>::row_max(largest);
    let is_finite = <Warp as Lanes>::row_sum(values[0usize].abs()) < real(f64::INFINITY) && top < real(f64::INFINITY);
    let shared = if are_keys { shared_top(top, is_finite) } else { real(0.0) };
    let factor = real(127.0) / max(max(top, shared), real(1e-35));
    let to = ptx::address_of(&args.codes) + line as u64 * comptime!(channels as u64) + own as u64 * 16;
    #[unroll]
    for chunk in 0..comptime!(len / 16) {
        let mut words = Sequence::<u32>::new();
        #[unroll]
        for word in 0..4usize {
            words.push(pack_four(
                &values,
                factor,
                comptime!([0, 1, 2, 3].map(|i| 16 * chunk + 4 * word + i)),
                Format::Int8,
            ));
        }
        let at = to + comptime!((chunk * 16 * ROW_LANES) as u64);
        ptx::store_quad_if(line < args.all_rows, at, words[0usize], words[1usize], words[2usize], words[3usize]);
    }
    let scale = real(comptime!((channels as f64).sqrt().recip())) / factor;
    let first = if are_keys { step * SCALE_WORDS } else { 0usize.runtime() };
    if own == 0 && line < args.all_rows {
        args.scales.store::<Real>(first + line, select(is_finite, scale, real(f64::NAN)));
    }
    if are_keys {
        if UNIT_POS_X == 0 {
            let at = first + (step + 1) * SCALED_KEYS + pair;
            args.scales.store::<Real>(at, select(shared > real(0.0), scale, real(0.0)));
        }
    }
}

/// The largest `top` among the keys of a cube if they can share its scale, and else zero. A key of zeros takes any.
#[cube]
fn shared_top(top: Real, is_finite: bool) -> Real {
    let largest = cube_max(select(is_finite, top, real(f64::INFINITY)));
    let smallest = -cube_max(select(top > real(0.0), -top, real(f64::NEG_INFINITY)));
    select(smallest >= largest * real(LEAST_SHARE) && largest < real(f64::INFINITY), largest, real(0.0))
}

#[cube]
fn pack_four(values: &Array<Real>, factor: Real, #[comptime] places: [usize; 4], #[comptime] format: Format) -> u32 {
    let (a, b) = (values[comptime!(places[0])] * factor, values[comptime!(places[1])] * factor);
    ptx::pack_bytes(a, b, values[comptime!(places[2])] * factor, values[comptime!(places[3])] * factor, format)
}

#[cube]
fn warp_max(value: Real) -> Real {
    let mut top = value;
    #[unroll]
    for stage in 0..5u32 {
        top = max(top, ptx::shuffle_xor::<Real>(top, comptime!(1u32 << stage)));
    }
    top
}

#[cube]
fn cube_max(value: Real) -> Real {
    let warps = comptime!(UNITS / 32);
    let mut of_warps = Shared::<[f32]>::new_slice(warps);
    let own = f32::cast_from(warp_max(value));
    if lane() == 0 {
        of_warps[UNIT_POS_X as usize / 32] = own;
    }
    sync_cube();
    let each = of_warps[lane() as usize % warps];
    // A later call may get the same memory.
    sync_cube();
    warp_max(Real::cast_from(each))
}

/// A cube transposes one of the `panels` of channels of a step's values. A unit has an octet of eight keys.
///
/// Of every 16 keys, each lane of the product holds the weights of a pair and of the pair eight further on, and takes
/// those for four neighbouring terms. So the keys are stored in that order.
#[cube]
fn transpose_values(args: &Args, #[comptime] panels: u32) {
    let loaded = comptime!(Registers::new("loaded", 8 * OCTET));
    ptx::declare(comptime!(vec![loaded]));
    let steps = args.padded_rows / comptime!(SCALED_KEYS as u32);
    let (block, panel) = (CUBE_POS_X / panels, CUBE_POS_X % panels);
    let (matrix, step) = (block / steps, block % steps);
    let (batch, head) = ((matrix / args.heads) as i32, (matrix % args.heads) as i32);
    let end = args.params.site::<Warp>(args.params.dense(batch), head * args.params.group).key_limit(args.rows);
    let (own, channel) = (UNIT_POS_X % 16, UNIT_POS_X / 16 * comptime!(OCTET as u32));
    let first = (step * comptime!(SCALED_KEYS as u32) + own / 2 * 16 + own % 2 * 4) as i32;
    #[unroll]
    for term in 0..8usize {
        let key = first + comptime!((term / 4 * 2 + term % 4 / 2 * 8 + term % 2) as i32);
        load_own(
            &args.source,
            args.source.address(batch, head, key, 0u32),
            key < end,
            panel * comptime!(PANEL as u32) + channel,
            term,
            loaded,
        );
    }
    let mut values = Array::<Real>::new(comptime!(8 * OCTET));
    let mut largest = real(0.0);
    #[unroll]
    for i in 0..comptime!(8 * OCTET) {
        // e4m3 has no infinity. As a NaN, it shows in the output and leaves the scale alone.
        let value = loaded_value(&args.source, loaded, comptime!(i / OCTET), comptime!(i % OCTET));
        values[i] = select(value.abs() < real(f64::INFINITY), value, real(f64::NAN));
        largest = max(largest, values[i].abs());
    }
    let factor = real(comptime!(f64::from(LARGEST_E4M3))) / max(cube_max(largest), real(1e-30));
    let line = CUBE_POS_X as u64 * comptime!(PANEL as u64) + channel as u64;
    let to = ptx::address_of(&args.codes) + line * comptime!(SCALED_KEYS as u64) + own as u64 * 8;
    #[unroll]
    for i in 0..OCTET {
        let low = pack_four(&values, factor, comptime!([0, 1, 2, 3].map(|term| term * OCTET + i)), Format::E4m3);
        let high = pack_four(&values, factor, comptime!([4, 5, 6, 7].map(|term| term * OCTET + i)), Format::E4m3);
        let (low, high) = (Real::cast_from(f32::reinterpret(low)), Real::cast_from(f32::reinterpret(high)));
        ptx::store_pair_if(true, to + comptime!((i * SCALED_KEYS) as u64), low, high);
    }
    if UNIT_POS_X == 0 {
        args.scales.store::<Real>(
            block as usize * SCALE_WORDS + panel as usize,
            real(comptime!(0.5f64.powi(HEADROOM as i32))) / factor,
        );
    }
}

/// q, k and the transposed v as TMA takes them, and their scales.
pub(super) fn quantize(job: Job<'_>, operands: Operands) -> ([DeviceTensor; 3], Option<ScalesLaunch>) {
    let Job { launcher, problem, inputs, .. } = job;
    let (steps, width) = (problem.keys.div_ceil(SCALED_KEYS), operands.k.channels);
    let shapes = [
        (&inputs.q, [problem.queries, width], [problem.queries, 1]),
        (&inputs.k, [steps * SCALED_KEYS, width], [steps, SCALED_KEYS + SCALE_WORDS]),
        (&inputs.v, [steps * operands.v.channels, SCALED_KEYS], [steps, SCALE_WORDS]),
    ];
    let [(q, of_q), (k, of_k), (v, of_v)] = [0, 1, 2].map(|which| {
        let (source, [rows, bytes], [down, across]) = shapes[which];
        let [batch, heads, own_rows, _] = source.shape[..] else { unreachable!("an operand has four axes") };
        let codes = launcher.empty(&[batch, heads, rows, bytes], Format::E4m3.dtype());
        let scales = launcher.empty(&[batch, heads, down, across], problem.real());
        launcher.address([&codes]);
        let padded_rows = if which == 0 { own_rows } else { steps * SCALED_KEYS };
        let args = ArgsLaunch {
            params: if which == 2 && job.rule.key_limit.is_some() { job.params() } else { job.params_without_rule() },
            source: View::read(&readable(launcher, source, Format::of(source.dtype))),
            codes: Binding::write(&codes),
            scales: Binding::write(&scales),
            heads: heads as u32,
            rows: own_rows as i32,
            padded_rows: padded_rows as u32,
            all_rows: batch * heads * padded_rows,
        };
        if which == 2 {
            let panels = operands.v.channels / PANEL;
            let spec =
                Spec { name: "attention_hopper_quantize_values", units: UNITS, cubes: batch * heads * steps * panels };
            launcher.launch::<Args, u32>(spec, transpose_values::expand, args, panels as u32);
        } else {
            let cubes = (args.all_rows * ROW_LANES).div_ceil(UNITS);
            let spec = Spec { name: "attention_hopper_quantize_rows", units: UNITS, cubes };
            launcher.launch::<Args, (usize, bool)>(spec, rotate_rows::expand, args, (width, which == 1));
        }
        (codes.viewed_as(Format::F16.dtype()), View::read(&scales))
    });
    ([q, k, v], Some(ScalesLaunch { q: of_q, k: of_k, v: of_v }))
}
