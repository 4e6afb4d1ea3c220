//! What the tests are written with.

mod accuracy;
mod array;
mod case;
mod device;
mod full;
mod logged;
mod module;
mod oracle;
mod pack;
mod stored;
mod target;

pub use accuracy::{assert_equal, assert_rounds_to, relative_error};
pub use array::{Array, round_to_e4m3};
pub use case::{Case, Learned, Results};
pub use device::{client, dirty_memory, distinct_kernels, launched, panic_message};
pub use full::while_full;
pub use logged::warnings;
pub use module::{assert_models_agree, copy_into, gradients_of, weights_of};
pub use oracle::{At, Meaning, Reader};
pub use pack::{Pack, as_batch, as_pack, vector};
pub use stored::{Stored, write_tokens};
pub use target::{SMALL_CARD_BYTES, Scope, Target};
