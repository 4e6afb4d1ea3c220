//! One step of a consumer's mainloop, in the three parts between which the mainloop does its other work.

use super::{
    args::Memory,
    eight_bits::{RowScales, finish_panels, start_panels, take_weights, weigh_sums},
};
use crate::{
    algorithm::{Columns, Rows, Softmax},
    engine::{
        hopper::{pipeline::ItemQueue, tiles::STRIP, warpgroups::PingPong},
        tensor_core::{Warp, read_bias, read_result, rescale, write_rounded},
    },
    launch::Real,
    tile::{Tile, ptx},
};
use cubecl::prelude::*;

/// Starts `O += P V`, with the V of iteration `iter`.
#[cube]
pub(super) fn start_output(memory: &Memory, iter: u32) {
    let products = comptime!(memory.tiles.products());
    if comptime!(memory.tiles.overlaps()) {
        memory.v_pipeline.consumer_wait(iter);
    }
    if comptime!(memory.tiles.operands.has_eight_bits()) {
        start_panels(memory, iter);
    } else {
        ptx::wgmma_fence();
        ptx::wgmma_registers(products.o, products.p, memory.v(iter));
        ptx::wgmma_commit();
    }
}

/// Waits for that product, and releases its V.
#[cube]
pub(super) fn finish_output(memory: &Memory, iter: u32) {
    if comptime!(memory.tiles.operands.has_eight_bits()) {
        finish_panels(memory, iter);
    } else {
        ptx::wgmma_wait(0usize);
    }
    memory.v_pipeline.consumer_release(iter);
}

#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct Iteration {
    pub iter: u32,
    /// Of its item.
    #[cube(comptime)]
    pub is_first: bool,
}

#[cube]
impl Iteration {
    /// Starts its S, and the `P V` of the step before.
    pub fn start(&self, memory: &Memory, ping_pong: PingPong, q: Tile) {
        let (products, is_beside) =
            (comptime!(memory.tiles.products()), comptime!(!self.is_first && memory.tiles.overlaps()));
        if comptime!(self.is_first || is_beside) {
            memory.k_pipeline.consumer_wait(self.iter);
            ping_pong.wait();
        } else {
            // Even a wait that returns at once takes a while, so each falls beside a product: that for V beside S.
            ping_pong.wait();
            start_output(memory, self.iter - 1);
            memory.k_pipeline.consumer_wait(self.iter);
            finish_output(memory, self.iter - 1);
        }
        let k = memory.k(self.iter);
        ptx::wgmma_fence();
        ptx::wgmma_tiles(products.s, q, k.t());
        ptx::wgmma_commit();
        if is_beside {
            start_output(memory, self.iter - 1);
        }
        ping_pong.pass();
        if comptime!(self.is_first) {
            ptx::clear(products.o.result);
        }
    }

    /// Waits for its S, and gives the unit's bias if that came with K. That frees its K, unless scales lie beside it. If it
    /// `is_last`, it also frees the Q of the cube's `nth` item.
    pub fn wait_for_scores(&self, memory: &Memory, queue: ItemQueue, nth: u32, is_last: bool) -> Sequence<Real> {
        let tiles = comptime!(memory.tiles);
        let bias = if comptime!(tiles.bias.is_some()) {
            read_bias(memory.bias(self.iter).down(UNIT_POS_X / 32, STRIP), 0u32, comptime!(tiles.fragment()))
        } else {
            Sequence::<Real>::new()
        };
        if comptime!(!tiles.overlaps()) {
            memory.v_pipeline.consumer_wait(self.iter);
        }
        ptx::wgmma_wait(comptime!(usize::from(!self.is_first && tiles.overlaps())));
        if comptime!(!tiles.operands.has_eight_bits()) {
            memory.k_pipeline.consumer_release(self.iter);
        }
        queue.pipeline.consumer_release_if(is_last, nth);
        bias
    }

    /// Turns S into P. The registers of P and O are written only once the last `P V` has ended.
    pub fn softmax(
        &self,
        memory: &Memory,
        rows: &Rows,
        columns: Columns,
        scales: &mut RowScales,
        bias: &Sequence<Real>,
        softmax: &mut Softmax,
    ) {
        let (tiles, products) = (comptime!(memory.tiles), comptime!(memory.tiles.products()));
        if comptime!(tiles.operands.has_eight_bits()) {
            let has_risen = weigh_sums(memory, self.iter, rows, columns, scales, bias, softmax);
            if comptime!(!self.is_first && tiles.overlaps()) {
                finish_output(memory, self.iter - 1);
            }
            take_weights(tiles);
            if comptime!(!self.is_first) {
                if has_risen {
                    ptx::scale_rows(products.o.result, &softmax.correction, 2usize);
                }
            }
        } else {
            let mut scores = read_result(products.s);
            softmax.step::<Warp>(rows, columns, &mut scores, bias);
            if comptime!(!self.is_first) {
                if comptime!(tiles.rescales_lazily()) {
                    // It returns at once, but keeps ptxas from moving the next wait ahead of the softmax.
                    memory.v_pipeline.consumer_wait(self.iter - 1);
                }
                finish_output(memory, self.iter - 1);
            }
            write_rounded(products.p, &scores);
            if comptime!(!self.is_first) {
                rescale(&*softmax, products.o.result, comptime!(tiles.rescales_lazily()));
            }
        }
    }
}
