//! The f32 sums of the gradient of q: adding to them, and rounding them.
//!
//! They lie in the order of the registers that fill them, so that each atomic add of a warp covers
//! 128 adjacent bytes: `[strip of queries, octet of channels, 4, lane]`.

use crate::{
    DeviceTensor,
    algorithm::{Job, Run},
    engine::tensor_core::{
        lanes::{first_row, lane},
        ptx::{self, Read, Registers, WarpProduct},
        q_gradient::Finish,
    },
    launch::{Launcher, Real, Spec},
    plan::Tiles,
};
use cubecl::prelude::*;

const REGISTER_BYTES: usize = 32 * 4;
const OCTET_BYTES: usize = 4 * REGISTER_BYTES;

/// How the warps divide a step's queries and channels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Division {
    down: usize,
    across: usize,
    /// Of each warp.
    strips: usize,
    octets: usize,
}

impl Tiles {
    /// The even division that keeps the most warps busy, and then reads the least.
    fn division(self) -> Division {
        let (strips, octets) = (self.columns / 16, self.heads.scoring / 8);
        let divisors = |count: usize| (1..=count).filter(move |divisor| count % divisor == 0);
        divisors(strips)
            .flat_map(|down| divisors(octets).map(move |across| (down, across)))
            .filter(|(down, across)| down * across <= self.warps)
            .map(|(down, across)| Division { down, across, strips: strips / down, octets: octets / across })
            .min_by_key(|division| (division.strips * division.octets, 2 * division.strips + division.octets))
            .expect("one warp can take it all")
    }

    pub(super) fn q_gradient(self) -> WarpProduct {
        let Division { strips, octets, .. } = self.division();
        WarpProduct {
            operand: self.heads.operand,
            result: Registers::new("q_gradient", strips * octets * 4),
            strips,
            depth: self.rows(),
            accumulate: false,
            right: Read::OverRows { pitch: self.pitch(self.heads.scoring) },
        }
    }

    pub(super) fn q_sum_bytes(self) -> usize {
        self.columns * self.heads.scoring * 4
    }
}

/// Adds the product of the tiles `score_gradients` and `k` to the `block` of sums of a step's `queries`.
#[cube]
pub(super) fn add(block: u64, score_gradients: u32, k: u32, queries: Run, #[comptime] tiles: Tiles) {
    let (division, product) = (comptime!(tiles.division()), comptime!(tiles.q_gradient()));
    let (size, all_octets) = (comptime!(tiles.heads.operand.size() as u32), comptime!(tiles.heads.scoring / 8));
    let (warp, busy) = (UNIT_POS_X / 32, comptime!(division.down * division.across));
    if comptime!(busy == tiles.warps) || warp < comptime!(busy as u32) {
        let strip = warp % comptime!(division.down as u32) * comptime!(division.strips as u32);
        let octet = warp / comptime!(division.down as u32) * comptime!(division.octets as u32);
        let read = comptime!(Read::OverRows { pitch: tiles.pitch(tiles.columns) });
        ptx::warp_multiply_tiles(product, score_gradients + strip * 16 * size, read, k + octet * 8 * size);
        let first = strip * comptime!(all_octets as u32) + octet;
        let own = block + (first * comptime!(OCTET_BYTES as u32) + lane() * 4) as u64;
        #[unroll]
        for i in 0..comptime!(product.result.len) {
            let place = comptime!(i / 4 % division.strips * all_octets + i / 4 / division.strips);
            let address = own + comptime!((place * OCTET_BYTES + i % 4 * REGISTER_BYTES) as u64);
            // In a pack, the block holds other sequences' queries too.
            if comptime!(queries.may_start_early) {
                let query = first_row(strip) + comptime!((i / 4 % division.strips * 16 + i % 4 / 2 * 8) as i32);
                ptx::add_if(queries.has(query), address, product.result, i);
            } else {
                ptx::add(address, product.result, i);
            }
        }
    }
}

/// One cube for each strip of queries, and one unit for an octet of two queries that lie eight apart.
#[cube]
fn kernel(args: &Finish, #[comptime] channels: usize) {
    let sums = comptime!(Registers::new("sum", 16));
    ptx::declare(sums);
    let (row, octet) = (UNIT_POS_X % 8, UNIT_POS_X / 8);
    let corner = args.corner(row, 16usize, octet * 8);
    let source = ptx::address_of(&args.sums)
        + CUBE_POS_X as u64 * comptime!((channels / 8 * OCTET_BYTES) as u64)
        + (octet * comptime!(OCTET_BYTES as u32) + row * 16) as u64;
    #[unroll]
    for register in 0..4usize {
        let offset = comptime!((register * REGISTER_BYTES) as u64);
        ptx::load_quad_if(true, comptime!(sums.chunk(register, 4)), source + offset);
    }
    #[unroll]
    for lower in 0..2usize {
        let mut values = Sequence::<Real>::new();
        #[unroll]
        for channel in 0..8usize {
            values.push(ptx::get::<Real>(sums, comptime!((lower * 2 + channel % 2) * 4 + channel / 2)));
        }
        args.store(corner, comptime!(lower as u32 * 8), 0u32, &values);
    }
}

pub(super) fn finish(
    launcher: &Launcher<'_>,
    job: Job<'_>,
    tiles: Tiles,
    sums: &DeviceTensor,
    gradient: &DeviceTensor,
) {
    let (problem, strips) = (&job.call.problem, sums.shape[2] * tiles.columns / 16);
    let channels = tiles.heads.scoring;
    let spec = Spec { name: "attention_ampere_finish", units: channels, cubes: problem.batch * problem.heads * strips };
    launcher.launch::<Finish, usize>(spec, kernel::expand, Finish::bind(problem, sums, strips, gradient), channels);
}
