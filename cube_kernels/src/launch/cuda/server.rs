//! Every use of CubeCL's server.
//!
//! CubeCL packs a kernel's arguments only on their way to a server. So this crate has a server of its own, the
//! *relay*, which owns no memory and does nothing but launch. It shares the thread and the queue of CubeCL's CUDA
//! server, which keeps the two in order, and borrows that server's streams and buffers for each launch. Since the
//! launches go through a client, CubeCL's dry runs, profiles and observers see them like any other.

use super::{
    compiled::{Compiled, Launchable},
    driver::{Argument, Device, capture_number},
};
use cubecl::{cuda::CudaRuntime, prelude::*};
use cubecl_common::{
    bytes::Bytes,
    device::{DeviceId, DeviceService, ServerUtilitiesHandle, ServiceId},
    device_handle::DeviceHandle,
    profile::ProfileDuration,
};
use cubecl_environment::{future::DynFut, stream::StreamId};
use cubecl_server::{
    dry_run::LaunchMode,
    logging::ServerLogger,
    memory_management::{ManagedMemoryHandle, MemoryAllocationMode, StreamMemoryReport},
    runtime::Runtime,
    server::{
        BufferBinding, CopyDescriptor, Handle, KernelArguments, KernelResource, ProfileError, ProfilingToken, Server,
        ServerCommunication, ServerError, ServerStorage, ServerUtilities,
    },
    storage::{ComputeStorage, ManagedResource},
    stream::{ExecuteScope, WriteScoped},
};
use std::{any::Any, fmt, sync::Arc};

type CudaServer = <CudaRuntime as Runtime>::Server;

fn is_cuda(service: ServiceId) -> bool {
    service == ServiceId::of::<CudaServer>(service.device)
}

/// CUDA's number for the device of `client`, if it is CUDA's.
pub(super) fn card_index(client: &Client) -> Option<u16> {
    Some(client.service_id()).filter(|&service| is_cuda(service)).map(|service| service.device.index_id)
}

/// The same memory, for a launch through the relay: a client refuses what another server has allocated.
pub fn relayed(mut handle: Handle) -> Handle {
    if is_cuda(handle.service) {
        handle.service = ServiceId::of::<Relay>(handle.service.device);
    }
    handle
}

/// See [`capture_number`]. It waits for the device's thread.
pub(super) fn recording(client: &Client) -> Option<Option<u64>> {
    let (cuda, stream) = (DeviceHandle::<CudaServer>::new(client.service_id().device), StreamId::current());
    Relay::with_cuda(&cuda, |server| {
        capture_number(server.write_streams().resolve(stream, [].into_iter()).ok()?.current().sys)
    })
}

/// At most once for each device.
pub(super) fn start_relay(client: &Client, device: Device) -> Client {
    let id = client.service_id().device;
    let cuda = DeviceHandle::<CudaServer>::new(id);
    let utilities = cuda.utilities().downcast().expect("a server has a server's utilities");
    Client::init(id, Relay { cuda, utilities, device })
}

struct Relay {
    cuda: DeviceHandle<CudaServer>,
    utilities: Arc<ServerUtilities>,
    device: Device,
}

impl Relay {
    /// It runs at once on that server's thread, which is where the relay is called.
    fn with_cuda<R: Send>(cuda: &DeviceHandle<CudaServer>, task: impl FnOnce(&mut CudaServer) -> R + Send) -> R {
        cuda.submit_blocking(task).unwrap_or_else(|error| panic!("CubeCL's CUDA server failed: {error:?}"))
    }
}

/// What a launch fails to write carries the error to whoever reads it. Its inputs stay as they are.
fn launch(
    server: &mut CudaServer,
    device: &Device,
    kernel: &Compiled,
    grid: [u32; 3],
    bindings: &KernelArguments,
    stream: StreamId,
) {
    let mut written = server.write_set();
    // CubeCL takes every tensor map to be written. A kernel that stores through one binds that tensor as well.
    written.extend(bindings.resources.iter().zip(&bindings.declared_io).filter_map(|declared| match declared {
        (KernelResource::Buffer(binding), io) if io.is_writable() => Some(binding.clone()),
        _ => None,
    }));
    let scope =
        ExecuteScope::launching(server, KernelId::new::<Launchable>(), stream, bindings.buffers_read(None), written);
    scope.execute(|server| {
        device.make_current(kernel.name())?;
        let function = kernel.function(device)?;
        // This orders the stream behind those that own the buffers.
        let mut streams = server.write_streams().resolve(stream, bindings.buffers())?;
        let mut arguments = Vec::with_capacity(bindings.resources.len() + 1);
        for (resource, binding) in bindings.resources.iter().zip(bindings.buffers()) {
            // A graph that is being recorded must keep this memory where it is.
            streams.current().capturing.touch(binding.stream, binding.memory.descriptor().location());
            let memory = &mut streams.get(&binding.stream).memory_management_gpu;
            let address = memory.get_resource(binding.memory.clone(), binding.offset_start, binding.offset_end)?.ptr;
            arguments.push(match resource {
                KernelResource::Buffer(_) => Argument::Pointer(address),
                KernelResource::TensorMap(described) => function.tensor_map(&described.map, address)?,
            });
        }
        // A tensor map brings an argument for its shape in device memory, which no kernel of this crate reads.
        if bindings.info.dynamic_metadata_offset < bindings.info.data.len() {
            arguments.push(Argument::Pointer(0));
        }
        // SAFETY: the arguments were registered in the order in which the kernel was expanded. CubeCL gives memory
        // only to later work on its own stream, and `streams` pins what belongs to another.
        unsafe { function.launch(streams.current().sys, grid, &arguments, &bindings.info.data) }
    });
}

impl Server for Relay {
    unsafe fn launch(
        &mut self,
        kernel: Box<dyn CubeKernel>,
        count: CubeCount,
        bindings: KernelArguments,
        stream: StreamId,
        mode: LaunchMode,
    ) {
        let (Some(&Launchable(kernel)), CubeCount::Static(x, y, z)) = ((&*kernel as &dyn Any).downcast_ref(), count)
        else {
            unreachable!("only `Card::launch` reaches the relay")
        };
        let device = &self.device;
        match mode {
            LaunchMode::Execute => {
                Self::with_cuda(&self.cuda, |cuda| launch(cuda, device, kernel, [x, y, z], &bindings, stream))
            }
            // A dry run is there to compile.
            LaunchMode::Skip => kernel.wait(),
        }
    }

    fn logger(&self) -> Arc<ServerLogger> {
        self.utilities.logger.clone()
    }

    fn utilities(&self) -> Arc<ServerUtilities> {
        self.utilities.clone()
    }

    // A client that profiles its launches calls these.

    fn start_profile(&mut self, stream: StreamId) -> Result<ProfilingToken, ServerError> {
        Self::with_cuda(&self.cuda, |cuda| cuda.start_profile(stream))
    }

    fn end_profile(&mut self, stream: StreamId, token: ProfilingToken) -> Result<ProfileDuration, ProfileError> {
        Self::with_cuda(&self.cuda, |cuda| cuda.end_profile(stream, token))
    }

    fn abandon_profile(&mut self, stream: StreamId, token: ProfilingToken) {
        Self::with_cuda(&self.cuda, |cuda| cuda.abandon_profile(stream, token));
    }

    // Nothing calls the rest, which the trait asks for.

    fn initialize_memory(&mut self, _: ManagedMemoryHandle, _: u64, _: StreamId) -> Result<(), ServerError> {
        only_launches()
    }

    fn read(&mut self, _: Vec<CopyDescriptor>, _: StreamId) -> DynFut<Result<Vec<Bytes>, ServerError>> {
        only_launches()
    }

    fn write(&mut self, _: Vec<(CopyDescriptor, Bytes)>, _: StreamId) {
        only_launches()
    }

    fn sync(&mut self, _: Vec<BufferBinding>, _: StreamId) -> DynFut<Result<(), ServerError>> {
        only_launches()
    }

    fn check(&mut self, _: Vec<BufferBinding>, _: StreamId) -> Result<(), ServerError> {
        only_launches()
    }

    fn flush(&mut self, _: StreamId) -> Result<(), ServerError> {
        only_launches()
    }

    fn memory_report(&mut self, _: StreamId) -> Option<StreamMemoryReport> {
        only_launches()
    }

    fn memory_cleanup(&mut self, _: StreamId) -> Result<(), ServerError> {
        only_launches()
    }

    fn allocation_mode(&mut self, _: MemoryAllocationMode, _: StreamId) {
        only_launches()
    }
}

fn only_launches() -> ! {
    unreachable!("the relay's client is private, and only launches")
}

impl ServerStorage for Relay {
    type Storage = <CudaServer as ServerStorage>::Storage;

    fn get_resource(
        &mut self,
        _: BufferBinding,
        _: StreamId,
    ) -> Result<ManagedResource<<Self::Storage as ComputeStorage>::Resource>, ServerError> {
        only_launches()
    }
}

impl ServerCommunication for Relay {}

impl DeviceService for Relay {
    fn init(_: DeviceId) -> Self {
        unreachable!("`start_relay` makes it")
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        self.utilities.clone()
    }
}

impl fmt::Debug for Relay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Relay")
    }
}
