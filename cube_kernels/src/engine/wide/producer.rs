//! Hopper's producer warp, which goes through the same steps as the consumers and fills the ring. For an FP8 cache, all
//! four warps of its warpgroup do.

use super::{args::WideArgs, ring::Ring};
use crate::{
    engine::{
        hopper::{Pieces, TmaSide, TmaTensor},
        tensor_core::{Fp8Rows, Sharing, Warp},
    },
    geometry::{Pages, RowRange},
    schedule::Steps,
    tile::{Tile, ptx},
};
use cubecl::prelude::*;

#[cube]
fn load_step(pages: &Pages, maps: &TmaSide, ring: &mut Ring, columns: RowRange) {
    let (tiles, is_paged) = (comptime!(ring.tiles), pages.is_bound());
    let pieces = Pieces::locate(pages, columns, tiles.columns);
    #[unroll]
    for number in 0..comptime!(tiles.chunks().len()) {
        let chunk = comptime!(tiles.chunks()[number]);
        let count = comptime!(chunk.panels.iter().flatten().count());
        ring.pipeline.producer_acquire(ring.iter);
        let barrier = ring.pipeline.producer_expect(ring.iter, comptime!(count * tiles.layout().panels.layout.bytes()));
        #[unroll]
        for place in 0..count {
            let to = ring.panel(ring.iter, comptime!(place as u32));
            let channel = comptime!((chunk.panels[place].unwrap() * tiles.line()) as i32);
            if comptime!(chunk.side == 0) {
                load_panel(&maps.qk, to, columns, pieces, channel, barrier, is_paged);
            } else {
                load_panel(&maps.vo, to, columns, pieces, channel, barrier, is_paged);
            }
        }
        ring.iter += 1;
    }
}

#[cube]
fn load_panel(
    from: &TmaTensor,
    to: Tile,
    columns: RowRange,
    pieces: Pieces,
    channel: i32,
    barrier: u32,
    #[comptime] is_paged: bool,
) {
    if is_paged {
        from.load_pieces(to, columns.head, pieces, channel, barrier);
    } else {
        from.load_from(to, columns, channel, barrier);
    }
}

/// As [`load_step`], for an FP8 cache. The copies run ahead of the widening as far as the consumers can free stages.
#[cube]
fn widen_step(args: &WideArgs, ring: &mut Ring, columns: RowRange) {
    let (tiles, count) = (comptime!(ring.tiles), comptime!(ring.tiles.chunks().len()));
    let sharing = comptime!(Sharing { layout: tiles.layout().panels.layout, units: 128 });
    let (rows, ahead) = (Fp8Rows::locate(&args.pages, columns, sharing), comptime!(count.min(tiles.stages - 1) - 1));
    #[unroll]
    for number in 0..comptime!(count + ahead) {
        if comptime!(number < count) {
            let iter = ring.iter + comptime!(number as u32);
            ring.pipeline.producer_acquire(iter);
            ring.copy_codes(args, &rows, comptime!(tiles.chunks()[number]), iter, true);
        }
        ptx::cp_async_commit();
        if comptime!(number >= ahead) {
            let iter = ring.iter + comptime!((number - ahead) as u32);
            ptx::cp_async_wait(ahead);
            ring.widen(comptime!(tiles.chunks()[number - ahead]), iter, 128usize);
            ring.pipeline.producer_commit(iter);
        }
    }
    ring.iter += comptime!(count as u32);
}

#[cube]
pub(super) fn fill_ring(args: &WideArgs, ring: &mut Ring) {
    let (params, tiling) = (&args.params, comptime!(ring.tiles.tiling()));
    #[comptime]
    if let ComptimeOption::Some(maps) = &args.maps {
        maps.qk.prefetch_map();
        maps.vo.prefetch_map();
    }
    for number in range_stepped(CUBE_POS_X, args.scheduler.count(), CUBE_COUNT_X) {
        let item = args.scheduler.item(params, args.scheduler.locate(number, tiling), tiling);
        let (first_head, end_head) = item.query_heads(params, tiling);
        let bounds = item.bounds(params, &params.site::<Warp>(item.segment, first_head), tiling);
        for head in first_head..end_head {
            let of_head = item.of_head(params, head, tiling);
            let steps = Steps::new(bounds, &args.lists, of_head, tiling);
            for index in 0..steps.count {
                let columns = args.columns_of(of_head, bounds, steps.at(&args.lists, index).tile, tiling);
                #[comptime]
                match &args.maps {
                    ComptimeOption::Some(maps) => load_step(&args.pages, maps, ring, columns),
                    ComptimeOption::None => widen_step(args, ring, columns),
                }
            }
        }
    }
}
