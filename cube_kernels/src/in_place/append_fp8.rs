//! Writing new keys and values into the pages of an FP8 cache.
//!
//! A unit writes one piece of a row. Each reads the whole row for its scale, which needs no exchange between units.

use crate::{
    algorithm::to_e4m3,
    geometry::Indices,
    launch::{DeviceTensor, Launcher, View},
    problem::{HIGHEST_SCALE, LARGEST_E4M3, PIECE, e4m3_byte, lowest_scale},
};
use cubecl::{
    ir::{FloatKind, UIntKind},
    prelude::*,
};

#[derive(CubeType, CubeLaunch)]
struct Rounding {
    pool: View,
    new: View,
    /// The first of the two scales of a key and its value that it writes, and one past the last.
    #[cube(comptime)]
    sides: (usize, usize),
}

#[derive(CubeType, CubeLaunch)]
struct Args {
    pools: Sequence<Rounding>,
    scales: View,
    places: Indices,
    lowest_scale: i32,
    /// Of the wider pool.
    pieces: usize,
    heads: usize,
    page_size: i32,
    capacity: i32,
    /// The pieces of one pool.
    len: usize,
}

#[cube]
fn power_of_two(exponent: i32) -> f32 {
    f32::reinterpret(((exponent + 127) as u32) << 23)
}

#[cube]
impl Rounding {
    /// Zero past the row's end.
    fn value(&self, from: usize, channel: usize) -> f32 {
        let value = f32::cast_from(self.new.load(from, min(channel, self.new.channels - 1)));
        select(channel < self.new.channels, value, 0.0f32)
    }

    /// The bits of the row's largest magnitude, among which a NaN is the largest of all.
    fn largest(&self, from: usize) -> u32 {
        let mut largest = 0u32;
        for first in range_stepped(0usize, self.new.channels, PIECE) {
            #[unroll]
            for channel in 0..PIECE {
                largest = max(largest, u32::reinterpret(self.value(from, first + channel)) & 0x7fff_ffff);
            }
        }
        largest
    }

    fn write(&self, args: &Args, token: i32, head: i32, place: i32, piece: usize) {
        let (from, page, row) = (self.new.offset(0i32, head, token), place / args.page_size, place % args.page_size);
        let largest = self.largest(from);
        let fits = largest <= comptime!((LARGEST_E4M3 * 2f32.powi(HIGHEST_SCALE)).to_bits());
        // The largest code is 1.75 times 2^8, and any greater mantissa carries into the exponent.
        let exponent = min(max(((largest + 0x1f_ffff) >> 23) as i32 - 127 - 8, args.lowest_scale), HIGHEST_SCALE);
        #[unroll]
        for word in 0..comptime!(PIECE / 4) {
            let mut codes = 0u32;
            #[unroll]
            for byte in 0..4usize {
                let channel = comptime!((0..PIECE).find(|&channel| e4m3_byte(channel) == 4 * word + byte).unwrap());
                let code = to_e4m3(self.value(from, piece * PIECE + channel) * power_of_two(-exponent));
                codes |= select(fits, code, 0u32) << comptime!(8 * byte as u32);
            }
            self.pool
                .buffer
                .store::<u32>(self.pool.offset(page, head, row) + piece * comptime!(PIECE / 4) + word, codes);
        }
        if piece == 0 {
            let scale = select(fits, u32::reinterpret(power_of_two(exponent)), comptime!(f32::NAN.to_bits()));
            #[unroll]
            for side in comptime!(self.sides.0)..comptime!(self.sides.1) {
                args.scales.buffer.store::<u32>(args.scales.offset(page, head, row) + side, scale);
            }
        }
    }
}

#[cube]
fn kernel(args: &Args, #[comptime] _config: ()) {
    let (line, piece) = (ABSOLUTE_POS % args.len / args.pieces, ABSOLUTE_POS % args.pieces);
    let (token, head) = ((line / args.heads) as i32, (line % args.heads) as i32);
    let place = args.places.at(0i32, token);
    #[unroll]
    for number in 0..args.pools.len() {
        let own = &args.pools[number];
        if ABSOLUTE_POS / args.len == number && piece * PIECE < own.new.channels && place >= 0 && place < args.capacity
        {
            own.write(args, token, head, place, piece);
        }
    }
}

/// As [`append`](super::append()), into `pools` of codes and their `scales`. A row with a value that is not finite, or
/// is beyond the largest scale, gets NaN for its scale.
pub fn append_fp8(
    client: &Client,
    pools: &[DeviceTensor],
    scales: &DeviceTensor,
    new: &[DeviceTensor],
    places: &DeviceTensor,
) {
    let [pages, heads, page_size, _] = pools[0].shape[..] else { unreachable!("a pool has four axes") };
    let pieces = new.iter().map(|new| new.shape[3].div_ceil(PIECE)).fold(0, usize::max);
    let (len, launcher) = (heads * new[0].shape[2] * pieces, Launcher::new(client, ElemType::Float(FloatKind::F32)));
    launcher.address(pools.iter().chain(new));
    let words = |tensor: &DeviceTensor| View::write(&tensor.viewed_as(ElemType::UInt(UIntKind::U32)));
    let rounding = |side: usize| RoundingLaunch {
        pool: words(&pools[side]),
        new: View::read(&new[side]),
        sides: (side, if pools.len() == 1 { 2 } else { side + 1 }),
    };
    let args = ArgsLaunch {
        pools: (0..pools.len()).map(rounding).collect(),
        scales: words(scales),
        places: Indices::bind(Some(places)),
        lowest_scale: lowest_scale(new[0].dtype),
        pieces,
        heads,
        page_size: page_size as i32,
        capacity: (pages * page_size) as i32,
        len,
    };
    launcher.launch::<Args, ()>(
        launcher.elementwise("attention_append_fp8", pools.len() * len),
        kernel::expand,
        args,
        (),
    );
}
