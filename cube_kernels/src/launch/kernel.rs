//! A `#[cube]` function of one argument struct and one compile-time configuration, as a kernel.

use super::{float::Real, ptx, target::Target};
use cubecl::{ir::ContextExt, prelude::*};
use cubecl_common::hash::StableHasher;
use std::{
    any::TypeId,
    fmt::Debug,
    hash::{Hash, Hasher},
    sync::Arc,
};

/// The expansion of a kernel `fn(args: &A, #[comptime] config: C)`.
pub(super) type Body<A, C> = fn(&Scope, &<A as CubeType>::ExpandType, C);

/// A compile-time argument, and so a part of the compilation key.
pub trait Config: Copy + Eq + Hash + Debug + Send + Sync + 'static {}
impl<T: Copy + Eq + Hash + Debug + Send + Sync + 'static> Config for T {}

/// How a kernel shares the device with its own cubes, and with the kernels before and after it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Manner {
    /// It waits for the kernel before it, and at once lets the next one start to wait in turn.
    Plain,
    /// As `Plain`, for a Hopper kernel whose cubes each have a multiprocessor to themselves.
    Alone,
    /// As `Alone`, in clusters of two cubes.
    Paired,
    /// Each unit calls [`after_wait`](ptx::after_wait) itself. Until then, it reads only what has been published.
    Early,
    /// No later kernel starts until what this one has written can be read.
    Publishing,
}

/// What this crate's own compiler and launch need to know of a kernel, beyond what CubeCL's would.
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub trait OwnKernel: CubeKernel {
    /// Tells it from every other kernel, and is the same in every process.
    fn digest(&self) -> u128;
    /// In one cube.
    fn units(&self) -> u32;
    fn manner(&self) -> Manner;
    /// Whether it waits for the kernel before it, and so may be launched before that one ends.
    fn is_dependent(&self) -> bool;
}

/// All that tells one kernel from another on a device. Kernels of the same `A` and `C` differ in their names.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Key<Arguments, C> {
    pub name: &'static str,
    pub units: u32,
    pub manner: Manner,
    pub args: Arguments,
    pub config: C,
    pub real: ElemType,
    pub address_type: AddressType,
}

pub(super) fn settings(name: &str, units: u32, address_type: AddressType) -> KernelSettings {
    KernelSettings::new(*CubeDim::new_1d(units), ExecutionMode::Unchecked, address_type).kernel_name(name)
}

pub(super) struct Kernel<A: LaunchArg, C> {
    pub key: Key<A::CompilationArg, C>,
    pub body: Body<A, C>,
    /// `None` if CubeCL compiles it.
    pub target: Option<Target>,
    pub device_properties: Arc<DeviceProperties>,
    pub target_properties: Arc<TargetProperties>,
}

impl<A: LaunchArg, C: Config> PartialEq for Kernel<A, C> {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key
    }
}

impl<A: LaunchArg, C: Config> Hash for Kernel<A, C> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key.hash(state);
    }
}

impl<A: LaunchArg, C: Config> KernelMetadata for Kernel<A, C> {
    fn name(&self) -> &'static str {
        self.key.name
    }

    fn id(&self) -> KernelId {
        let Key { units, address_type, .. } = self.key;
        KernelId::new::<Self>().cube_dim(*CubeDim::new_1d(units)).address_type(address_type).info(self.key.clone())
    }

    fn address_type(&self) -> ElemType {
        self.key.address_type.unsigned_type()
    }
}

impl<A: LaunchArg, C: Config> CubeKernel for Kernel<A, C> {
    fn define(&self) -> KernelDefinition {
        let key = &self.key;
        let mut builder = KernelBuilder::new(settings(key.name, key.units, key.address_type));
        builder.runtime_properties((*self.target_properties).clone());
        builder.device_properties(&self.device_properties);
        builder.register_type::<Real>(key.real);
        builder.ctx_mut().set_aux_ty(self.target);
        let args = A::expand(&key.args, &mut builder);
        let body = |scope: &Scope| (self.body)(scope, &args, key.config);
        match key.manner {
            manner if manner == Manner::Early || !self.is_dependent() => body(&builder.scope),
            manner => ptx::after_previous_kernel(&builder.scope, manner == Manner::Publishing, body),
        }
        builder.build()
    }
}

impl<A: LaunchArg, C: Config> OwnKernel for Kernel<A, C> {
    /// A type's id changes with the release of Rust and of any crate that it depends on, so this covers CubeCL's
    /// transpiler too. The key goes in as text, since CubeCL's derived `Hash` leaves out which variant an enum is.
    fn digest(&self) -> u128 {
        StableHasher::hash_one(&(TypeId::of::<Self>(), format!("{:?}", self.key)))
    }

    fn units(&self) -> u32 {
        self.key.units
    }

    fn manner(&self) -> Manner {
        self.key.manner
    }

    fn is_dependent(&self) -> bool {
        self.target.is_some_and(|target| target.has_dependent_launch)
    }
}
