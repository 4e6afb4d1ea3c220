//! The products of one step of the backward mainloop, apart from dQ.

use crate::{
    algorithm::Columns,
    engine::{
        ampere::tiles::WarpBackward,
        tensor_core::{Head, first_column, first_row, read_bias},
    },
    launch::Real,
    tile::{Product, RegisterOperand, SharedMemory, Tile, ptx},
};
use cubecl::prelude::*;

/// The columns of one step, in shared memory.
#[derive(CubeType)]
pub(super) struct ColumnTiles {
    pub qk: Tile,
    pub vo: Tile,
    /// A [`statistics_tile`], if the columns are queries.
    pub statistics: Tile,
    pub bias: Tile,
}

/// A cube's shared memory, and this warp's place in its tiles.
#[derive(CubeType)]
pub(super) struct Memory {
    shared: SharedMemory,
    pub row_qk: Tile,
    pub row_vo: Tile,
    pub ds: Tile,
    p: Tile,
    /// The warp's first strip of rows.
    pub strip: u32,
    /// Its number among the warps that have those rows.
    pub across: u32,
    #[cube(comptime)]
    pub shape: WarpBackward,
}

#[cube]
impl Memory {
    pub fn new(#[comptime] shape: WarpBackward) -> Memory {
        let (tiles, layout) = (comptime!(shape.tiles), comptime!(shape.layout()));
        let shared = SharedMemory::new(layout.bytes);
        let (warp, warps_down) = (UNIT_POS_X / 32, comptime!((tiles.warps / tiles.warps_across) as u32));
        let across = if comptime!(shape.shares_rows()) { warp / warps_down } else { 0u32.runtime() };
        let (row_qk, row_vo) = (shared.tile(layout.row_qk, 0u32), shared.tile(layout.row_vo, 0u32));
        let (ds, p) = (shared.tile(layout.ds, 0u32), shared.tile(layout.p, 0u32));
        Memory {
            shared,
            row_qk,
            row_vo,
            ds,
            p,
            strip: warp % warps_down * comptime!(tiles.strips as u32),
            across,
            shape,
        }
    }

    /// Of step `index`.
    pub fn columns(&self, index: i32) -> ColumnTiles {
        let layout = comptime!(self.shape.layout());
        let stage = self.shared.stage(layout.stages, index as u32);
        let (qk, vo) = (stage.tile(layout.qk, 0u32), stage.tile(layout.vo, 0u32));
        ColumnTiles { qk, vo, statistics: stage.tile(layout.statistics, 0u32), bias: stage.tile(layout.bias, 0u32) }
    }

    /// The warp's share of `rows x columns^T`.
    fn multiply_pairs(&self, #[comptime] product: Product, rows: Tile, columns: Tile) {
        ptx::mma_tiles(
            product,
            rows.down(self.strip, 16usize),
            columns.down(self.across, comptime!(product.columns())).t(),
        );
    }

    /// Writes the warp's P or dS into its rows and columns of a tile.
    fn exchange(&self, #[comptime] from: RegisterOperand, to: Tile) {
        let tiles = comptime!(self.shape.tiles);
        let (rows, words) = (comptime!(2 * tiles.strips), comptime!(from.format.size() / 2));
        let column = self.across * comptime!(tiles.own_columns() as u32) + first_column() as u32;
        let own = to.from(first_row(self.strip) as u32, column);
        #[unroll]
        for pair in 0..comptime!(from.registers.len / words) {
            let address = own.at(comptime!(pair % rows * 8), comptime!(pair / rows * 8));
            ptx::store_shared_registers(address, comptime!(from.registers.chunk(pair, words)));
        }
    }

    /// Adds `left x columns` to a gradient of the rows. If warps share their rows, `left` is read from its `exchanged` tile.
    fn add_columns(
        &self,
        #[comptime] product: Product,
        #[comptime] left: RegisterOperand,
        exchanged: Tile,
        columns: Tile,
    ) {
        if comptime!(self.shape.shares_rows()) {
            ptx::mma_tiles(
                product,
                exchanged.down(self.strip, 16usize),
                columns.across(self.across, comptime!(product.columns())),
            );
        } else {
            ptx::mma_registers(product, left, columns);
        }
    }

    /// Adds the columns of step `index` to the gradients of the rows. If warps exchange dS, it leaves this warp's in
    /// shared memory.
    pub fn step(&self, index: i32, head: &Head, columns: Columns) {
        let (shape, products, tiles) = (comptime!(self.shape), comptime!(self.shape.products()), self.columns(index));
        let first = self.across * comptime!(shape.tiles.own_columns() as u32);
        self.multiply_pairs(products.s, self.row_qk, tiles.qk);
        let bias = if comptime!(shape.tiles.bias.is_some()) {
            read_bias(tiles.bias.down(first, 1usize), self.strip * 16, comptime!(shape.fragment()))
        } else {
            Sequence::<Real>::new()
        };
        let weights = head.weights(products, tiles.statistics, first, columns, &bias);
        if comptime!(shape.shares_rows()) {
            self.exchange(products.p, self.p);
        } else if comptime!(shape.kind.is_transposed()) {
            self.add_columns(products.dv, products.p, self.p, tiles.vo);
        }
        self.multiply_pairs(products.dp, self.row_vo, tiles.vo);
        head.differentiate(products, tiles.statistics, first, &weights);
        if comptime!(shape.exchanges_ds()) {
            self.exchange(products.ds, self.ds);
        }
        if comptime!(shape.shares_rows()) {
            // Each warp now reads the P and dS that the others with its rows have written.
            ptx::cube_sync();
            self.add_columns(products.dv, products.p, self.p, tiles.vo);
        }
        self.add_columns(products.d_qk, products.ds, self.ds, tiles.qk);
    }
}
