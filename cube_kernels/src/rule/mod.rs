//! The traced expression: its derivative, its range over a tile, and its inlining into kernels.

mod bind;
mod cost;
mod derivative;
mod expressions;
mod graph;
mod ops;
mod range;
mod site;

pub(crate) use bind::{LearnedLoad, RuleArgs, RuleBinding};
pub(crate) use cost::{Offsets, Use};
pub use expressions::{Params, Rule};
pub use graph::{Binary, Depends, Graph, Id, Kind, Leaf, Node, Part, Unary};
pub(crate) use ops::load_int;
pub(crate) use range::keep_bounds;
pub(crate) use site::{Exact, Maths, Site, SiteExpand};
