//! Launching a `#[cube]` function of one argument struct and one compile-time configuration.

use super::{DeviceTensor, Real};
use crate::plan::Hardware;
use cubecl::prelude::*;
use cubecl_cpp::{
    shared::{CompilationOptions, CppCompiler},
    target::Cuda,
};
use cubecl_runtime::compiler::Compiler;
use std::{
    fmt::Debug,
    hash::Hash,
    sync::{Arc, OnceLock},
};

/// The expansion of a kernel `fn(args: &A, #[comptime] config: C)`.
type Body<A, C> = fn(&Scope, &<A as CubeType>::ExpandType, C);

/// How one kernel is launched.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Spec {
    pub name: &'static str,
    pub units: usize,
    /// At least this many cubes run; a kernel ignores positions beyond it.
    pub cubes: usize,
}

/// What all the launches of one pass share.
pub(crate) struct Launcher<'a> {
    pub client: &'a Client,
    pub hardware: Hardware,
    pub real: ElemType,
    address_type: AddressType,
}

impl<'a> Launcher<'a> {
    pub fn new(client: &'a Client, real: ElemType) -> Self {
        Self { client, hardware: Hardware::of(client), real, address_type: AddressType::U32 }
    }

    /// Widens `usize` in later kernels if an offset into one of `tensors` needs it.
    pub fn address<'t>(&mut self, tensors: impl IntoIterator<Item = &'t DeviceTensor>) {
        if tensors.into_iter().any(|tensor| tensor.extent().max(tensor.len()) > i32::MAX as usize) {
            self.address_type = AddressType::U64;
        }
    }

    pub fn launch<A: LaunchArg, C: Config>(&self, spec: Spec, body: Body<A, C>, args: A::RuntimeArg, config: C) {
        let (launcher, kernel) = self.bind::<A, C>(spec, body, args, config);
        launcher.launch(self.grid(spec.cubes), kernel, self.client);
    }

    /// Launches a Hopper kernel that has a multiprocessor to itself.
    pub fn launch_alone<A: LaunchArg, C: Config>(&self, spec: Spec, body: Body<A, C>, args: A::RuntimeArg, config: C) {
        let (launcher, kernel) = self.bind::<A, C>(spec, body, args, config);
        let kernel = Transpiled { kernel, source: OnceLock::new() };
        launcher.launch(self.grid(spec.cubes), kernel, self.client);
    }

    fn bind<A: LaunchArg, C: Config>(
        &self,
        spec: Spec,
        body: Body<A, C>,
        args: A::RuntimeArg,
        config: C,
    ) -> (KernelLauncher, Kernel<A, C>) {
        let cube = *CubeDim::new_1d(spec.units as u32);
        let settings = KernelSettings::new(cube, ExecutionMode::Unchecked, self.address_type).kernel_name(spec.name);
        let mut launcher = KernelLauncher::new(settings.clone());
        launcher.with_scope(|scope| self.address_type.register(scope.state_mut()));
        let kernel = Kernel {
            name: spec.name,
            args: A::register(args, &mut launcher),
            config,
            body,
            real: self.real,
            settings,
            device: self.client.properties_shared(),
            target: self.client.target_properties_shared(),
        };
        (launcher, kernel)
    }

    /// Folds a count of cubes into the three axes that the device limits separately.
    fn grid(&self, cubes: usize) -> CubeCount {
        let (max_x, max_y, _) = self.client.properties().hardware.max_cube_count;
        let lines = cubes.div_ceil(max_x as usize).max(1);
        let z = lines.div_ceil(max_y as usize);
        let y = lines.div_ceil(z);
        CubeCount::Static(cubes.div_ceil(y * z) as u32, y as u32, z as u32)
    }
}

/// A compile-time argument, and so a part of the compilation key.
pub(crate) trait Config: Copy + Eq + Hash + Debug + Send + Sync + 'static {}
impl<T: Copy + Eq + Hash + Debug + Send + Sync + 'static> Config for T {}

struct Kernel<A: LaunchArg, C> {
    name: &'static str,
    args: A::CompilationArg,
    config: C,
    body: Body<A, C>,
    real: ElemType,
    settings: KernelSettings,
    device: Arc<DeviceProperties>,
    target: Arc<TargetProperties>,
}

impl<A: LaunchArg, C: Config> KernelMetadata for Kernel<A, C> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn id(&self) -> KernelId {
        KernelId::new::<Self>().cube_dim(self.settings.cube_dim).address_type(self.settings.address_type).info((
            self.name,
            self.args.clone(),
            self.config,
            self.real,
        ))
    }

    fn address_type(&self) -> ElemType {
        self.settings.address_type.unsigned_type()
    }
}

impl<A: LaunchArg, C: Config> CubeKernel for Kernel<A, C> {
    fn define(&self) -> KernelDefinition {
        let mut builder = KernelBuilder::new(self.settings.clone());
        builder.runtime_properties((*self.target).clone());
        builder.device_properties(&self.device);
        builder.register_type::<Real>(self.real);
        let args = A::expand(&self.args, &mut builder);
        (self.body)(&builder.scope, &args, self.config);
        builder.build()
    }
}

/// A kernel that reaches CubeCL as CUDA source: ptxas ignores `setmaxnreg` unless the launch bounds
/// name a number of cubes, which CubeCL's do not.
struct Transpiled<A: LaunchArg, C> {
    kernel: Kernel<A, C>,
    source: OnceLock<String>,
}

impl<A: LaunchArg, C: Config> Transpiled<A, C> {
    fn transpile(&self) -> String {
        let mut options = CompilationOptions::default();
        options.supports_features.grid_constants = true;
        let compiled = CppCompiler::<Cuda>::default()
            .compile(self.kernel.define(), &options)
            .unwrap_or_else(|error| panic!("{} does not transpile: {error}", self.kernel.name));
        // What is to be unrolled already is. More copies of a loop only cost registers.
        let source = compiled.source.replace("for (", "\n#pragma unroll 1\nfor (");
        // A source kernel gets no dynamic shared memory, but sm_90a allows all of it as static.
        let (before, after) = source.split_once("extern __shared__").expect("one shared arena");
        let arena = replace_once(after, "[];", &format!("[{}];", compiled.shared_memory_size));
        let bounds = format!("__launch_bounds__({}", self.kernel.settings.cube_dim.num_elems());
        replace_once(&format!("{before}__shared__{arena}"), &format!("{bounds})"), &format!("{bounds}, 1)"))
    }
}

fn replace_once(text: &str, from: &str, to: &str) -> String {
    assert!(text.contains(from), "CubeCL's CUDA source no longer holds `{from}`");
    text.replacen(from, to, 1)
}

impl<A: LaunchArg, C: Config> KernelMetadata for Transpiled<A, C> {
    fn name(&self) -> &'static str {
        self.kernel.name()
    }

    fn id(&self) -> KernelId {
        self.kernel.id()
    }

    fn address_type(&self) -> ElemType {
        self.kernel.address_type()
    }
}

impl<A: LaunchArg, C: Config> CubeKernel for Transpiled<A, C> {
    /// Does the work, because CubeCL turns a panic into a failed launch here and not in `source`.
    /// Beside a source, it reads only the settings of the definition.
    fn define(&self) -> KernelDefinition {
        self.source.get_or_init(|| self.transpile());
        KernelBuilder::new(self.kernel.settings.clone()).build()
    }

    fn source(&self) -> Option<PrecompiledSource> {
        Some(PrecompiledSource {
            source: self.source.get_or_init(|| self.transpile()).clone(),
            entrypoint_name: self.kernel.name.to_owned(),
            lang: CppCompiler::<Cuda>::default().lang_tag(),
        })
    }
}
