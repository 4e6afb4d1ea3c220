//! Loading and storing a tensor's rows in whole, aligned octets of channels.

use super::{
    layout::Format,
    ptx::{self, Registers},
};
use crate::launch::{Real, View, ViewExpand};
use cubecl::prelude::*;

/// Tensor cores read and write tensors in runs of this many channels.
pub const OCTET: usize = 8;

#[cube]
impl View {
    /// How its values are packed into words: not at all for f32.
    pub fn packing(&self) -> comptime_type!(Option<Format>) {
        let dtype = self.buffer.element();
        comptime!((dtype.size() == 2).then(|| Format::of(dtype)))
    }

    /// The bytes of one value.
    pub fn size(&self) -> comptime_type!(usize) {
        let dtype = self.buffer.element();
        comptime!(dtype.size())
    }

    pub fn address(&self, batch: i32, head: i32, row: i32, channel: u32) -> u64 {
        let size = self.size();
        ptx::address_of(&self.buffer) + (self.offset(batch, head, row) as u64 + channel as u64) * comptime!(size as u64)
    }

    /// Whether the octet that starts at `channel` is a part of the rows.
    pub fn has(&self, channel: u32) -> bool {
        channel < self.channels as u32
    }

    /// Starts to load the octet at `address`, or zeros if it is not `inside`.
    pub fn load_octet(&self, inside: bool, address: u64, #[comptime] into: Registers) {
        ptx::clear(into);
        #[unroll]
        for quad in 0..comptime!(into.len / 4) {
            ptx::load_quad_if(inside, comptime!(into.chunk(quad, 4)), address + comptime!(quad as u64 * 16));
        }
    }

    /// Value `i` of a loaded octet.
    pub fn value(&self, #[comptime] octet: Registers, #[comptime] i: usize) -> Real {
        let packing = self.packing();
        if comptime!(packing.is_some()) {
            ptx::unpack(ptx::get::<u32>(octet, comptime!(i / 2)), comptime!(i % 2), comptime!(packing.unwrap()))
        } else {
            ptx::get::<Real>(octet, i)
        }
    }

    pub fn store_octet(&self, inside: bool, address: u64, values: &Sequence<Real>) {
        let (packing, size) = (self.packing(), self.size());
        let mut words = Sequence::<u32>::new();
        #[unroll]
        for i in 0..comptime!(OCTET * size / 4) {
            words.push(if comptime!(packing.is_some()) {
                ptx::pack(values[comptime!(2 * i)], values[comptime!(2 * i + 1)], comptime!(packing.unwrap()))
            } else {
                u32::reinterpret(f32::cast_from(values[i]))
            });
        }
        #[unroll]
        for quad in 0..comptime!(size / 2) {
            let i = comptime!(4 * quad);
            let (a, b, c, d) = (words[i], words[comptime!(i + 1)], words[comptime!(i + 2)], words[comptime!(i + 3)]);
            ptx::store_quad_if(inside, address + comptime!(quad as u64 * 16), a, b, c, d);
        }
    }
}
