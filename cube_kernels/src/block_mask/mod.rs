//! Block sparsity: the lists of the tiles that a mask keeps.
//!
//! A band gives loop bounds. Any other mask is classified once, in square cells, and the classes are
//! turned into a list of tiles for each row of tiles that a kernel owns. In a pack, tiles lie where
//! their sequences do, so each kernel's lists are made straight from the mask. So are those of a mask of
//! the keys alone.

mod append;
mod cache;
mod classify;
mod key_mask;
mod list;
mod packed_list;
mod patch;
mod split_list;

pub use cache::TableCache;
