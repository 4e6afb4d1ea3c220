//! Writing new keys and values into the pages of a cache.

use crate::{
    geometry::Indices,
    launch::{DeviceTensor, Launcher, View},
};
use cubecl::{ir::FloatKind, prelude::*};

#[derive(CubeType, CubeLaunch)]
struct Transfer {
    pool: View,
    new: View,
}

#[derive(CubeType, CubeLaunch)]
struct Args {
    keys: Transfer,
    /// Absent if they lie in the keys.
    values: ComptimeOption<Transfer>,
    /// Of the wider.
    channels: usize,
    places: Indices,
    heads: usize,
    page_size: i32,
    capacity: i32,
    len: usize,
}

#[cube]
impl Transfer {
    fn copy(&self, token: i32, head: i32, page: i32, row: i32, channel: usize) {
        if channel < self.new.channels {
            let to = self.pool.offset(page, head, row) + channel * self.pool.channel_stride;
            let from = self.new.offset(0i32, head, token) + channel * self.new.channel_stride;
            self.pool.buffer.copy_from(to, &self.new.buffer, from);
        }
    }
}

#[cube]
fn kernel(args: &Args, #[comptime] _config: ()) {
    if ABSOLUTE_POS < args.len {
        let (line, channel) = (ABSOLUTE_POS / args.channels, ABSOLUTE_POS % args.channels);
        let (token, head) = ((line / args.heads) as i32, (line % args.heads) as i32);
        let place = args.places.at(0i32, token);
        if place >= 0 && place < args.capacity {
            args.keys.copy(token, head, place / args.page_size, place % args.page_size, channel);
            #[comptime]
            if let ComptimeOption::Some(values) = &args.values {
                values.copy(token, head, place / args.page_size, place % args.page_size, channel);
            }
        }
    }
}

/// Queues a copy of each token of the `new` keys and any values, `[1, heads, tokens, channels]`, into the
/// `pools`, `[pages, heads, page size, channels]`. Its place counts the rows of all pages; a token
/// whose place is not in the pools is skipped.
pub fn append(client: &Client, pools: &[DeviceTensor], new: &[DeviceTensor], places: &DeviceTensor) {
    let [pages, heads, page_size, _] = pools[0].shape[..] else { unreachable!("a pool has four axes") };
    let channels = new.iter().map(|new| new.shape[3]).fold(0, usize::max);
    let len = heads * new[0].shape[2] * channels;
    let launcher = Launcher::new(client, ElemType::Float(FloatKind::F32));
    launcher.address(pools.iter().chain(new));
    let transfer = |side: usize| TransferLaunch::new(View::write(&pools[side]), View::read(&new[side]));
    let (keys, values) = (transfer(0), (pools.len() > 1).then(|| transfer(1)).into());
    let (places, capacity) = (Indices::bind(Some(places)), (pages * page_size) as i32);
    let args = ArgsLaunch { keys, values, channels, places, heads, page_size: page_size as i32, capacity, len };
    launcher.launch::<Args, ()>(launcher.elementwise("attention_append", len), kernel::expand, args, ());
}
