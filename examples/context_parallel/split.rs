//! Causal attention whose keys are spread over devices.

use burn::tensor::{Device, Tensor};
use burn_flash_attention::{Attention, Mask, merge, param};

/// Each device gets all queries and one run of the keys and values. The results are joined where q is, and
/// gradients flow back the same way. `attention` must not depend on a key's position, nor have sinks.
pub fn causal_over(devices: &[Device], attention: &Attention, [q, k, v]: [Tensor<4>; 3]) -> (Tensor<4>, Tensor<3>) {
    let (home, keys) = (q.device(), k.dims()[2]);
    let each = keys.div_ceil(devices.len());
    merge(devices.iter().zip((0..keys).step_by(each)).map(|(device, first)| {
        let [k, v] = [&k, &v].map(|all| all.clone().narrow(2, first, each.min(keys - first)).to_device(device));
        // A part counts its keys from its own start.
        let causal = Mask::keep(|at| at.q.ge(at.kv + param(first)));
        let (out, lse) = attention.clone().mask(causal).forward_with_lse(q.clone().to_device(device), k, v);
        (out.to_device(&home), lse.to_device(&home))
    }))
}
