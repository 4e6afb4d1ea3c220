//! Where a test runs.

use burn::tensor::{DType, Device, DeviceType};
use burn_flash_attention::{Attention, Engine, Precision};

/// The shared memory of a cube on an RTX 3090, 4090 or 5090.
pub const SMALL_CARD_BYTES: usize = 99 << 10;

/// The targets that a test is for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Scope {
    /// The reference and every engine.
    All,
    /// Every engine.
    Engines,
    /// Every engine, on a GPU only.
    Gpu,
    /// Hopper and Ampere.
    TensorCores,
    Hopper,
    Ampere,
    Portable,
    /// As `Models`, if `TEST_PRETRAINED` allows downloads.
    Pretrained,
    /// The same, apart from CubeCL's CPU runtime, where Burn's matrix products would take minutes.
    PretrainedWhole,
    /// The reference, and under the name `portable` whichever engine a call gets that forces none.
    Models,
    /// Once, on Burn's `Flex` backend.
    Host,
}

#[derive(Clone)]
pub struct Target {
    pub name: &'static str,
    /// With autodiff.
    pub device: Device,
    /// `None` for the reference.
    pub engine: Option<Engine>,
    pub is_gpu: bool,
    /// If not, calls choose their own kernels, and the engine only says what to expect of those.
    pub is_forced: bool,
}

/// Burn's default device, which restores an optimiser's state, would be CUDA even without a GPU.
fn engines_device(gpus: &[Device]) -> Device {
    if gpus.is_empty() && std::env::var_os("BURN_DEVICE").is_none() {
        // SAFETY: no test has started and no device has been used, so this is the only thread.
        unsafe { std::env::set_var("BURN_DEVICE", if cfg!(feature = "cpu") { "cpu" } else { "flex" }) };
    }
    Device::default()
}

impl Target {
    pub fn all() -> Vec<Self> {
        #[cfg(feature = "cuda")]
        let gpus = Device::enumerate(DeviceType::Cuda).into_vec();
        #[cfg(not(feature = "cuda"))]
        let gpus = Vec::new();
        let device = engines_device(&gpus);
        let is_gpu = gpus.contains(&device);
        let fused = |name, engine| Self {
            name,
            device: device.clone().autodiff(),
            engine: Some(engine),
            is_gpu,
            is_forced: true,
        };
        vec![
            Self::reference(),
            fused("portable", Engine::Portable),
            fused("ampere", Engine::Ampere),
            fused("hopper", Engine::Hopper),
        ]
    }

    pub fn reference() -> Self {
        Self { name: "reference", device: Device::flex().autodiff(), engine: None, is_gpu: false, is_forced: false }
    }

    pub fn is_in(&self, scope: Scope) -> bool {
        match scope {
            Scope::All => true,
            Scope::Engines | Scope::Gpu => self.engine.is_some(),
            Scope::TensorCores => self.has_tensor_cores(),
            Scope::Hopper => self.engine == Some(Engine::Hopper),
            Scope::Ampere => self.engine == Some(Engine::Ampere),
            Scope::Portable => self.engine == Some(Engine::Portable),
            Scope::Pretrained | Scope::PretrainedWhole | Scope::Models => !self.has_tensor_cores(),
            Scope::Host => self.engine.is_none(),
        }
    }

    /// The CPU runtime replays a graph by calling its closure again.
    pub fn records_graphs(&self) -> bool {
        super::client(self).properties().hardware.num_cpu_cores.is_none()
    }

    pub fn has_tensor_cores(&self) -> bool {
        matches!(self.engine, Some(Engine::Hopper | Engine::Ampere))
    }

    /// What the products of `dtype` tensors round their operands to, if a call allows `wanted`.
    pub fn rounding(&self, dtype: DType, wanted: Precision) -> Precision {
        if self.has_tensor_cores() && dtype == DType::F32 { wanted } else { Precision::Exact }
    }

    /// Whether the device ought to have the engine. It does not ask the crate: a test of an engine that the crate has
    /// lost must fail, and not be skipped.
    fn has_engine(&self) -> bool {
        let identity = self.device.identity();
        let capability =
            identity.as_ref().and_then(|card| card.fingerprint.strip_prefix("ptx_sm")?.parse::<u32>().ok());
        assert_eq!(capability.is_some(), self.is_gpu, "the capability cannot be read from {identity:?}");
        let poses_as_rtx = std::env::var_os("FLASH_ATTENTION_COMPUTE_80").is_some_and(|value| value == "1");
        match self.engine {
            None => true,
            Some(Engine::Hopper) => capability == Some(90) && !poses_as_rtx,
            Some(Engine::Ampere) => capability >= Some(80),
            Some(_) => identity.is_some(),
        }
    }

    pub fn can_run(&self, scope: Scope) -> bool {
        let may_download = std::env::var_os("TEST_PRETRAINED").is_some();
        let is_at_hand = match scope {
            Scope::Gpu => self.is_gpu,
            Scope::Pretrained => may_download,
            Scope::PretrainedWhole => may_download && (self.is_gpu || self.engine.is_none()),
            _ => true,
        };
        is_at_hand && self.has_engine()
    }

    pub fn forced(&self, attention: Attention) -> Attention {
        self.engine.into_iter().filter(|_| self.is_forced).fold(attention, Attention::engine)
    }

    pub fn unforced(&self) -> Self {
        Self { is_forced: false, ..self.clone() }
    }

    /// As [`Self::forced`], on a card with 99 KiB of shared memory. No such card is Hopper's, so that
    /// engine is left to hand over to the next if its tiles do not fit.
    pub fn on_small_card(&self, attention: Attention) -> Attention {
        let attention = attention.shared_memory_limit(SMALL_CARD_BYTES);
        if self.engine == Some(Engine::Hopper) { attention } else { self.forced(attention) }
    }

    /// The device without autodiff.
    pub fn plain_device(&self) -> Device {
        self.device.clone().without_autodiff()
    }

    /// `small` where two cores have to do the work.
    pub fn size<T>(&self, small: T, large: T) -> T {
        match std::env::var("TEST_SIZE").as_deref() {
            Ok("small") => small,
            Ok("large") => large,
            Ok(other) => panic!("TEST_SIZE is `small` or `large`, not `{other}`"),
            Err(_) if self.is_gpu => large,
            Err(_) => small,
        }
    }

    /// The usual type with the most precise products on this target, which makes for the tightest bounds.
    pub fn dtype(&self) -> DType {
        self.dtypes()[0]
    }

    pub fn dtypes(&self) -> &'static [DType] {
        match self.engine {
            Some(Engine::Hopper) => &[DType::F16, DType::BF16],
            Some(Engine::Ampere) => &[DType::F16, DType::BF16, DType::F32],
            _ if self.device.supports_dtype(DType::BF16) || self.is_gpu => &[DType::F32, DType::F16, DType::BF16],
            // WGSL has no bf16.
            _ => &[DType::F32, DType::F16],
        }
    }
}
