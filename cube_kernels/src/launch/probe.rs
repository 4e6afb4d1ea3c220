//! Reading the limits of a device.

use super::{cuda::Card, setup_error::SetupError};
use crate::problem::{Hardware, HopperSupport};
use cubecl::{
    features::AtomicUsage,
    ir::{ElemType, FloatKind, Type, UIntKind},
    prelude::Client,
};

impl Hardware {
    /// Reads a device's limits. The first call for an NVIDIA GPU finds its compiler.
    pub fn of(client: &Client) -> Result<Self, SetupError> {
        Ok(Self::with_card(client, Card::of(client)?))
    }

    pub(super) fn with_card(client: &Client, card: Option<&Card>) -> Self {
        let (properties, target) = (client.properties(), card.map(Card::target));
        let hardware = &properties.hardware;
        let digits = properties.identity.fingerprint.strip_prefix("ptx_sm");
        let card_capability = digits.and_then(|digits| digits.parse().ok());
        let (capability, hopper) = match target {
            Some(target) => {
                (Some(target.capability), if target.has_hopper { HopperSupport::Full } else { HopperSupport::None })
            }
            // Of CubeCL's two CUDA compilers, the one that has inline PTX offers `cp.async`.
            None => (card_capability.filter(|_| properties.features.copy_async), HopperSupport::Slow),
        };
        let has_exact_sums = || {
            let wide_atomics = properties.atomic_type_usage(Type::atomic(ElemType::UInt(UIntKind::U64)));
            wide_atomics.contains(AtomicUsage::Add) && properties.supports_type(ElemType::Float(FloatKind::F64))
        };
        Self {
            capability: capability.filter(|&capability| capability >= 80),
            card_capability,
            hopper,
            is_nvrtc: target.is_some(),
            has_exact_sums: target.is_some() || has_exact_sums(),
            is_cpu: hardware.num_cpu_cores.is_some(),
            shared_memory: hardware
                .max_shared_memory_size
                .min(target.map_or(usize::MAX, |target| target.most_shared_memory)),
            max_units: hardware.max_units_per_cube as usize,
            multiprocessors: hardware.num_streaming_multiprocessors.unwrap_or(1) as usize,
        }
    }
}
