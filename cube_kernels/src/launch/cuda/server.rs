//! Every use of CubeCL's server.
//!
//! CubeCL packs a kernel's arguments only on their way to a server. So this crate has a server of its own, the
//! *relay*, which owns no memory and does nothing but launch. It shares the thread and the queue of CubeCL's CUDA
//! server, which keeps the two in order, and borrows that server's streams and buffers for each launch. Since the
//! launches go through a client, CubeCL's dry runs, profiles and observers see them like any other.

use super::{
    blas::{Addresses, Blas},
    compiled::Launchable,
    driver::{Argument, Device, Function, capture_number},
};
use crate::launch::gemm::Gemm;
use cubecl::{cuda::CudaRuntime, ir::UIntKind, prelude::*};
use cubecl_common::{
    bytes::Bytes,
    device::{DeviceId, DeviceService, ServerUtilitiesHandle, ServiceId},
    device_handle::DeviceHandle,
    profile::ProfileDuration,
};
use cubecl_environment::backtrace::BackTrace;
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
use cudarc::driver::sys::CUstream;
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

/// A product of cuBLASLt's, in the form in which CubeCL's client passes a kernel on. Its buffers are those of [`Addresses`].
pub(super) struct LibraryProduct(pub &'static Blas, pub Gemm);

impl KernelMetadata for LibraryProduct {
    fn name(&self) -> &'static str {
        "cublaslt_matmul"
    }

    fn id(&self) -> KernelId {
        KernelId::new::<Self>()
    }

    fn address_type(&self) -> ElemType {
        ElemType::UInt(UIntKind::U64)
    }
}

impl CubeKernel for LibraryProduct {
    fn define(&self) -> KernelDefinition {
        unreachable!("the relay compiles nothing")
    }
}

/// Gives `launch` CubeCL's stream and the addresses of the buffers. CubeCL gives their memory only to later work on that
/// stream. What a launch fails to write carries the error to whoever reads it, and its inputs stay as they are.
fn with_buffers(
    server: &mut CudaServer,
    bindings: &KernelArguments,
    stream: StreamId,
    launch: impl FnOnce(CUstream, &[u64]) -> Result<(), ServerError>,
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
        // This orders the stream behind those that own the buffers, and pins what belongs to another.
        let mut streams = server.write_streams().resolve(stream, bindings.buffers())?;
        let mut addresses = Vec::with_capacity(bindings.resources.len());
        for binding in bindings.buffers() {
            // A graph that is being recorded must keep this memory where it is.
            streams.current().capturing.touch(binding.stream, binding.memory.descriptor().location());
            let memory = &mut streams.get(&binding.stream).memory_management_gpu;
            addresses.push(memory.get_resource(binding.memory.clone(), binding.offset_start, binding.offset_end)?.ptr);
        }
        launch(streams.current().sys, &addresses)
    });
}

fn launch_kernel(
    function: &Function,
    grid: [u32; 3],
    bindings: &KernelArguments,
    stream: CUstream,
    addresses: &[u64],
) -> Result<(), ServerError> {
    let mut arguments = Vec::with_capacity(addresses.len() + 1);
    for (resource, &address) in bindings.resources.iter().zip(addresses) {
        arguments.push(match resource {
            KernelResource::Buffer(_) => Argument::Pointer(address),
            KernelResource::TensorMap(described) => function.tensor_map(&described.map, address)?,
        });
    }
    // A tensor map brings an argument for its shape in device memory, which no kernel of this crate reads.
    if bindings.info.dynamic_metadata_offset < bindings.info.data.len() {
        arguments.push(Argument::Pointer(0));
    }
    // SAFETY: the arguments were registered in the order in which the kernel was expanded, and `with_buffers` keeps their memory.
    unsafe { function.launch(stream, grid, &arguments, &bindings.info.data) }
}

fn launch_product(
    LibraryProduct(blas, gemm): &LibraryProduct,
    stream: CUstream,
    addresses: &[u64],
) -> Result<(), ServerError> {
    let &[left, right, out, workspace, ref bias @ ..] = addresses else {
        unreachable!("a product has four buffers or five")
    };
    let addresses = Addresses { left, right, out, workspace, bias: bias.first().copied() };
    // SAFETY: `Launcher::multiply` describes the tensors that it binds, and `with_buffers` keeps their memory.
    let outcome = unsafe { blas.launch(gemm, &addresses, stream.cast()) };
    outcome.map_err(|reason| LaunchError::Unknown { reason, backtrace: BackTrace::capture() }.into())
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
        let (device, name, kernel) = (&self.device, kernel.name(), &*kernel as &dyn Any);
        let (compiled, product) = (kernel.downcast_ref::<Launchable>(), kernel.downcast_ref::<LibraryProduct>());
        // A dry run is there to compile.
        if mode.is_skipped() {
            return compiled.into_iter().for_each(|kernel| kernel.0.wait());
        }
        let launch = |stream, addresses: &[u64]| match (compiled, product, &count) {
            (Some(kernel), _, &CubeCount::Static(x, y, z)) => {
                launch_kernel(kernel.0.function(device)?, [x, y, z], &bindings, stream, addresses)
            }
            (_, Some(product), _) => launch_product(product, stream, addresses),
            _ => unreachable!("only a `Card` reaches the relay"),
        };
        Self::with_cuda(&self.cuda, |cuda| {
            let current = device.make_current(name);
            with_buffers(cuda, &bindings, stream, |stream, addresses| current.and_then(|()| launch(stream, addresses)));
        });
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
