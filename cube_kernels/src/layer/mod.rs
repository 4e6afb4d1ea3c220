//! What surrounds the attention in a layer: its projections and norms, and the rotation of q and k.

mod column_sum;
mod lane;
mod norm;
mod product;
mod rotary;

pub use norm::RowNorm;
pub use product::LayerProduct;
pub use rotary::Turning;
