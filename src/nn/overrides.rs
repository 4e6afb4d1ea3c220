//! Settings that a module does not follow, and saying so.

use crate::{Attention, warning::warn_once};
use burn::nn::Dropout;

/// `attention` with the dropout `rate` of the module `name`, unless that is frozen.
pub(super) fn with_dropout(attention: &Attention, name: &str, rate: f64, module: &Dropout) -> Attention {
    let asked = attention.dropout;
    // The call refuses what is no probability.
    if !(0.0..=1.0).contains(&asked) {
        return attention.clone();
    }
    if asked != 0.0 && asked != rate {
        warn_once(format!(
            "{name} applies its own dropout of {rate}, and not the {asked} of the `Attention` that it is given"
        ));
    }
    attention.clone().dropout(if module.training.is_enabled() { rate } else { 0.0 })
}
