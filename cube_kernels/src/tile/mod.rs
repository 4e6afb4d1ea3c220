//! Typed tiles, the allocator of shared memory, and the instructions that move and multiply tiles.
//!
//! A tile knows its format, rows, channels and swizzle, so kernels address it by row and channel and never by byte.

mod allocator;
mod fragment;
mod layout;
mod octet;
pub mod ptx;
mod view;

pub use allocator::{Allocator, Buffers, Region, SharedMemory};
pub use fragment::Fragment;
pub use layout::{Format, LINE_BYTES, Swizzle, TileLayout};
pub use octet::OCTET;
pub use ptx::{Product, RegisterOperand, Registers};
pub use view::{GlobalTile, Tile};
