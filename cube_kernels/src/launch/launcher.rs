//! What the launches of one pass share.

use super::{
    buffer::{Binding, Buffer},
    cuda::{Card, Compiled},
    gemm::Gemm,
    kernel::{self, Body, Config, Kernel, Key, Manner},
    tensor::DeviceTensor,
};
use crate::problem::Hardware;
use cubecl::{
    dry_run,
    ir::FloatKind,
    prelude::*,
    server::{Handle, ProfilingToken},
};
use cubecl_environment::stream::StreamId;
use cubecl_runtime::client::ProfileWindow;
use std::cell::{Cell, RefCell};

/// How one kernel is launched.
#[derive(Debug, Clone, Copy)]
pub struct Spec {
    pub name: &'static str,
    pub units: usize,
    /// At least this many cubes run; a kernel ignores positions beyond it.
    pub cubes: usize,
}

/// What becomes of a stream's launches.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Phase {
    /// They run.
    Eager,
    /// They run, and a graph is about to be recorded.
    WarmUp,
    /// They go into the graph with this number.
    Recording(u64),
}

/// Allocates and launches for one pass.
pub struct Launcher<'a> {
    pub client: &'a Client,
    pub hardware: Hardware,
    pub real: ElemType,
    address_type: Cell<AddressType>,
    /// `None` if CubeCL compiles and launches.
    card: Option<&'static Card>,
    /// In a rehearsal, the kernels that the pass would have launched.
    rehearsed: Option<RefCell<Vec<&'static Compiled>>>,
}

impl<'a> Launcher<'a> {
    pub fn new(client: &'a Client, real: ElemType) -> Self {
        let card = Card::of(client).expect("the caller has read the hardware, and so has seen this error");
        let hardware = Hardware::with_card(client, card);
        Self { client, hardware, real, address_type: Cell::new(AddressType::U32), card, rehearsed: None }
    }

    /// For kernels that compute with values of `dtype`: in f32, unless it is wider.
    pub fn for_values(client: &'a Client, dtype: ElemType) -> Self {
        Self::new(client, if dtype.size() == 8 { dtype } else { ElemType::Float(FloatKind::F32) })
    }

    /// Goes through a `pass` on a card without allocating or launching. Its kernels start to compile.
    pub fn rehearse<T>(
        client: &'a Client,
        real: ElemType,
        pass: impl FnOnce(&Self) -> T,
    ) -> (T, Vec<&'static Compiled>) {
        let launcher = Self { rehearsed: Some(RefCell::default()), ..Self::new(client, real) };
        assert!(launcher.card.is_some(), "CubeCL cannot compile a kernel without launching it");
        (pass(&launcher), launcher.rehearsed.unwrap_or_default().into_inner())
    }

    /// False in a rehearsal and in CubeCL's dry runs. Nothing that the pass makes is written then, so none of it
    /// may be kept.
    pub fn executes(&self) -> bool {
        self.rehearsed.is_none() && !dry_run::launch_mode().is_skipped()
    }

    /// `None` in a capture that CubeCL launches, of which nothing more is known. In any other it waits for the device's
    /// thread.
    pub fn phase(&self) -> Option<Phase> {
        match self.client.is_capturing() {
            true => Some(self.card?.recording(self.client).ok()?.map_or(Phase::WarmUp, Phase::Recording)),
            false => Some(Phase::Eager),
        }
    }

    /// False if a launch that was to write one of `tensors` has failed. It waits for the device's thread.
    pub fn has_written<'t>(&self, tensors: impl IntoIterator<Item = &'t DeviceTensor>) -> bool {
        self.client.check(tensors.into_iter().map(|tensor| &tensor.handle)).is_ok()
    }

    pub(super) fn allocate(&self, bytes: usize) -> Handle {
        match self.rehearsed {
            Some(_) => Handle::new(self.client.service_id(), StreamId::current(), bytes as u64),
            None => self.client.empty(bytes),
        }
    }

    /// Widens `usize` in later kernels if an offset into one of `tensors` needs it.
    pub fn address<'t>(&self, tensors: impl IntoIterator<Item = &'t DeviceTensor>) {
        if tensors.into_iter().any(|tensor| tensor.extent().max(tensor.len()) > i32::MAX as usize) {
            self.address_type.set(AddressType::U64);
        }
    }

    /// A launch of one unit for each of `len` independent pieces of work.
    pub fn elementwise(&self, name: &'static str, len: usize) -> Spec {
        let units = self.hardware.units_per_cube(256);
        Spec { name, units, cubes: len.div_ceil(units) }
    }

    pub fn launch<A: LaunchArg, C: Config>(&self, spec: Spec, body: Body<A, C>, args: A::RuntimeArg, config: C) {
        self.launch_as::<A, C>(Manner::Plain, spec, body, args, config);
    }

    /// Launches a product of cuBLASLt's, on a card that has it. The `buffers` are the operands, the result, the workspace
    /// and any bias.
    pub fn multiply(&self, gemm: Gemm, buffers: impl IntoIterator<Item = Binding>) {
        let mut arguments = KernelLauncher::new(kernel::settings("matmul", 1, AddressType::U64));
        arguments.with_scope(|scope| AddressType::U64.register(scope.state_mut()));
        buffers.into_iter().for_each(|buffer| _ = Buffer::register(buffer, &mut arguments));
        self.card.expect("the caller has checked it").multiply(gemm, arguments);
    }

    /// Sends what has been queued on to the device's thread at once.
    pub fn hurry(&self) {
        // CubeCL has no other call that flushes its queue without blocking. No window has this token.
        let token = ProfilingToken { id: u64::MAX };
        self.client.profile_abandon(ProfileWindow { stream_id: StreamId::current(), token });
    }

    pub fn launch_as<A: LaunchArg, C: Config>(
        &self,
        manner: Manner,
        spec: Spec,
        body: Body<A, C>,
        args: A::RuntimeArg,
        config: C,
    ) {
        let (name, units, address_type) = (spec.name, spec.units as u32, self.address_type.get());
        let mut arguments = KernelLauncher::new(kernel::settings(name, units, address_type));
        arguments.with_scope(|scope| address_type.register(scope.state_mut()));
        let args = A::register(args, &mut arguments);
        let key = Key { name, units, manner, args, config, real: self.real, address_type };
        let kernel = Kernel::<A, C> {
            key,
            body,
            target: self.card.map(Card::target),
            device_properties: self.client.properties_shared(),
            target_properties: self.client.target_properties_shared(),
        };
        let Some(card) = self.card else { return arguments.launch(self.grid(spec.cubes), kernel, self.client) };
        let compiled = card.compile(kernel);
        match &self.rehearsed {
            Some(rehearsed) => {
                arguments.discard();
                rehearsed.borrow_mut().push(compiled);
            }
            None => card.launch(compiled, self.grid(spec.cubes), arguments),
        }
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
