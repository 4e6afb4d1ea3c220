//! What surrounds the attention in a layer: its projections, and the norm and rotation of q and k.

mod product;
mod rotary;
mod rotary_lane;

pub use product::LayerProduct;
pub use rotary::Turning;
