//! The calls into CUDA's driver.

use super::image::Image;
use crate::launch::setup_error::SetupError;
use cubecl::{
    prelude::*,
    server::{ServerError, TensorMapMeta},
};
use cubecl_environment::backtrace::BackTrace;
use cudarc::driver::{DriverError, result, sys};
use libloading::Library;
use std::{
    array,
    ffi::{CString, c_void},
    mem, ptr,
};

/// A card, with the primary context that CubeCL uses too.
pub(super) struct Device {
    context: sys::CUcontext,
    /// Ten times the compute capability.
    pub capability: u32,
    /// The CUDA version of the driver: major and minor.
    pub driver: (u32, u32),
}

// SAFETY: any thread may make a context current, and this one is never released.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// A loaded kernel. Its module is never unloaded, since a graph may hold it.
pub(super) struct Function {
    name: &'static str,
    handle: sys::CUfunction,
    units: u32,
    shared_bytes: u32,
    is_dependent: bool,
}

// SAFETY: the handle is only ever handed back to the driver, which is thread-safe.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

/// One argument of a kernel, apart from the block of scalars.
pub(super) enum Argument {
    Pointer(u64),
    Map(sys::CUtensorMap),
}

fn failure(name: &str, what: &str, error: DriverError) -> ServerError {
    let reason = format!("CUDA's driver could not {what} {name}: {:?}", error.0);
    LaunchError::Unknown { reason, backtrace: BackTrace::capture() }.into()
}

/// The number of the graph that `stream` is recording, if it is; or `None` if the driver does not say.
pub(super) fn capture_number(stream: sys::CUstream) -> Option<Option<u64>> {
    type Unasked = *mut c_void;
    type Query = unsafe extern "C" fn(sys::CUstream, *mut u32, *mut u64, Unasked, Unasked, Unasked) -> u32;
    let (mut status, mut number, unasked) = (0, 0, ptr::null_mut());
    // SAFETY: every driver from CUDA 11.3 on has this function with this type, though cudarc binds it only for some.
    // The library is loaded already. The function writes the two integers, and skips the null pointers.
    let error = unsafe {
        let driver = Library::new(if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" }).ok()?;
        let query = driver.get::<Query>("cuStreamGetCaptureInfo_v2").ok()?;
        query(stream, &mut status, &mut number, unasked, unasked, unasked)
    };
    (error == 0).then_some((status != 0).then_some(number))
}

impl Device {
    pub fn open(index: u16) -> Result<Self, SetupError> {
        use sys::CUdevice_attribute::*;
        let open = || -> Result<Self, DriverError> {
            let (device, mut version) = (result::device::get(index.into())?, 0);
            // SAFETY: the device is the driver's own, and `version` outlives the call that writes it.
            unsafe {
                sys::cuDriverGetVersion(&mut version).result()?;
                let major = result::device::get_attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
                let minor = result::device::get_attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
                Ok(Self {
                    context: result::primary_ctx::retain(device)?,
                    capability: (major * 10 + minor) as u32,
                    driver: (version as u32 / 1000, version as u32 % 1000 / 10),
                })
            }
        };
        match open().map_err(|error| SetupError::Driver(format!("{:?}", error.0)))? {
            Self { driver: (major @ ..12, minor), .. } => Err(SetupError::OldDriver { major, minor }),
            device => Ok(device),
        }
    }

    /// The other calls here need this first, on the same thread.
    pub fn make_current(&self, name: &str) -> Result<(), ServerError> {
        // SAFETY: the context was retained, and is never released.
        unsafe { result::ctx::set_current(self.context) }.map_err(|error| failure(name, "set the context for", error))
    }

    pub fn load(
        &self,
        name: &'static str,
        image: &Image,
        units: u32,
        is_dependent: bool,
    ) -> Result<Function, ServerError> {
        let (entry, shared_bytes) = (CString::new(name).expect("a name holds no zero byte"), image.shared_bytes);
        let most_shared = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the code is a whole cubin or a terminated text, from NVRTC or checked against its checksum.
        let load = || unsafe {
            let handle = result::module::get_function(result::module::load_data(image.code.as_ptr().cast())?, entry)?;
            result::function::set_function_attribute(handle, most_shared, shared_bytes as i32).map(|()| handle)
        };
        let handle = load().map_err(|error| failure(name, "load", error))?;
        Ok(Function { name, handle, units, shared_bytes, is_dependent })
    }
}

impl Function {
    /// Describes the tensor at `address` to TMA. The kernels have one kind of map: four axes of 16-bit values,
    /// in boxes whose rows are swizzled.
    pub fn tensor_map(&self, map: &TensorMapMeta, address: u64) -> Result<Argument, ServerError> {
        let (shape, strides) = (map.metadata.shape(), map.metadata.strides());
        let TensorMapFormat::Tiled(TiledArgs { tile_size }) = &map.format else { unreachable!("a map is tiled") };
        assert!(shape.len() == 4 && map.elem_ty.size() == 2 && map.swizzle == TensorMapSwizzle::B128);
        // The driver takes the innermost axis first, and no stride for it.
        let shape: [u64; 4] = array::from_fn(|axis| shape[3 - axis] as u64);
        let strides: [u64; 3] = array::from_fn(|axis| strides[2 - axis] as u64 * 2);
        let sizes: [u32; 4] = array::from_fn(|axis| tile_size[3 - axis] as u32);
        let mut encoded = sys::CUtensorMap { opaque: [0; 16] };
        // SAFETY: the arrays have the lengths that four axes ask for, and the driver checks their values.
        let status = unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut encoded,
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                4,
                address as *mut c_void,
                shape.as_ptr(),
                strides.as_ptr(),
                sizes.as_ptr(),
                [1; 4].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        status.result().map_err(|error| failure(self.name, "describe a tensor to", error))?;
        Ok(Argument::Map(encoded))
    }

    /// # Safety
    /// `arguments` and then `scalars` must be what the kernel takes, and its memory must stay until it has run.
    pub unsafe fn launch(
        &self,
        stream: sys::CUstream,
        grid: [u32; 3],
        arguments: &[Argument],
        scalars: &[u64],
    ) -> Result<(), ServerError> {
        let addresses = arguments.iter().map(|argument| match argument {
            Argument::Pointer(pointer) => ptr::from_ref(pointer).cast::<c_void>(),
            Argument::Map(map) => ptr::from_ref(map).cast(),
        });
        let mut addresses: Vec<_> = addresses.chain([scalars.as_ptr().cast()]).map(<*const _>::cast_mut).collect();
        // SAFETY: zeros are valid for both structs, which outlive the call. The driver only reads the arguments,
        // for which the caller vouches.
        let status = unsafe {
            let (mut dependent, mut config): (sys::CUlaunchAttribute, sys::CUlaunchConfig) = mem::zeroed();
            dependent.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            dependent.value.programmaticStreamSerializationAllowed = 1;
            [config.gridDimX, config.gridDimY, config.gridDimZ] = grid;
            [config.blockDimX, config.blockDimY, config.blockDimZ] = [self.units, 1, 1];
            (config.sharedMemBytes, config.hStream) = (self.shared_bytes, stream);
            (config.attrs, config.numAttrs) = (&raw mut dependent, self.is_dependent.into());
            sys::cuLaunchKernelEx(&config, self.handle, addresses.as_mut_ptr(), ptr::null_mut())
        };
        status.result().map_err(|error| failure(self.name, "launch", error))
    }
}
