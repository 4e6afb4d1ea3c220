//! The portable engine: plain CubeCL, with no plane operations and no tensor cores.
//!
//! A unit owns whole rows. Its cube stages a few columns at a time in shared memory, where all its units read them.
//! Backward has one kernel that owns queries and one that owns keys, and so needs no atomic adds for q, k and v.

mod backward;
mod dots;
mod forward;
mod grid;
mod plan;
mod preprocess;
mod tile;

pub use plan::PortablePlan;
