//! NVIDIA's run-time compiler.

use super::library::{MAJORS, symbol};
use libloading::Library;
use std::{
    ffi::{CString, c_char, c_int, c_void},
    path::Path,
    ptr,
};

type Program = *mut c_void;
type Status = c_int;
const SUCCESS: Status = 0;

pub(super) struct Nvrtc {
    library: Library,
    /// Never called: the compiler opens it by name, which finds it once it is loaded.
    _builtins: Option<Library>,
    /// Major and minor.
    pub version: (u32, u32),
}

/// What a compilation gives.
pub(super) struct Output {
    /// Empty for a virtual architecture.
    pub cubin: Vec<u8>,
    /// It ends in a zero byte.
    pub ptx: Vec<u8>,
    pub log: String,
}

impl Nvrtc {
    /// `Ok(None)` if there is no library at `path`.
    pub fn open(path: &Path) -> Result<Option<Self>, String> {
        // SAFETY: loading NVRTC runs its initialisers, which ask nothing of the caller.
        let Ok(library) = (unsafe { Library::new(path) }) else { return Ok(None) };
        let (mut major, mut minor) = (0, 0);
        // SAFETY: this is the function's type in nvrtc.h, and it writes only the two integers.
        unsafe {
            symbol::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> Status>(&library, "nvrtcVersion")?(
                &mut major, &mut minor,
            )
        };
        let beside = match cfg!(windows) {
            true => format!("nvrtc-builtins64_{major}{minor}.dll"),
            false => format!("libnvrtc-builtins.so.{major}.{minor}"),
        };
        // SAFETY: as above. That library holds only data.
        let _builtins = unsafe { Library::new(path.with_file_name(beside)) }.ok();
        Ok(Some(Self { library, _builtins, version: (major as u32, minor as u32) }))
    }

    pub fn is_known(&self) -> bool {
        self.version.0 >= MAJORS[MAJORS.len() - 1]
    }

    /// Ten times each compute capability that it compiles for.
    pub fn capabilities(&self) -> Result<Vec<u32>, String> {
        type Query = unsafe extern "C" fn(*mut c_int) -> Status;
        let mut count = 0;
        // SAFETY: these are the functions' types, and the list has the length that the first gives.
        unsafe {
            symbol::<Query>(&self.library, "nvrtcGetNumSupportedArchs")?(&mut count);
            let mut list = vec![0; count as usize];
            symbol::<Query>(&self.library, "nvrtcGetSupportedArchs")?(list.as_mut_ptr());
            Ok(list.into_iter().map(|capability| capability as u32).collect())
        }
    }

    /// The error is the compiler's log. Any thread may call this, and several at once.
    pub fn compile(&self, source: &str, options: &[String]) -> Result<Output, String> {
        type Names = *const *const c_char;
        type Create = unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Names, Names) -> Status;
        type Compile = unsafe extern "C" fn(Program, c_int, Names) -> Status;
        type Destroy = unsafe extern "C" fn(*mut Program) -> Status;

        let terminated = |text: &str| CString::new(text).map_err(|error| error.to_string());
        let source = terminated(source)?;
        let options = options.iter().map(|option| terminated(option)).collect::<Result<Vec<_>, _>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let mut program = ptr::null_mut();
        // SAFETY: these are the functions' types. The strings outlive the calls, and the program is used only
        // between its creation and its destruction.
        let (status, [cubin, ptx, log]) = unsafe {
            let create = symbol::<Create>(&self.library, "nvrtcCreateProgram")?;
            let compile = symbol::<Compile>(&self.library, "nvrtcCompileProgram")?;
            let destroy = symbol::<Destroy>(&self.library, "nvrtcDestroyProgram")?;
            let status = create(&mut program, source.as_ptr(), c"kernel.cu".as_ptr(), 0, ptr::null(), ptr::null());
            if status != SUCCESS {
                return Err(format!("nvrtcCreateProgram gave the status {status}"));
            }
            let status = compile(program, options.len() as c_int, options.as_ptr());
            let results = ["CUBIN", "PTX", "ProgramLog"].map(|what| self.result(program, what));
            destroy(&mut program);
            (status, results)
        };
        let log = String::from_utf8_lossy(&log?).trim_end_matches(['\0', '\n']).to_owned();
        match status {
            SUCCESS => Ok(Output { cubin: cubin?, ptx: ptx?, log }),
            _ => Err(format!("NVRTC gave the status {status}: {log}")),
        }
    }

    /// What `nvrtcGet{what}` gives, or nothing if the program has none.
    ///
    /// # Safety
    /// `program` must be live.
    unsafe fn result(&self, program: Program, what: &str) -> Result<Vec<u8>, String> {
        type Size = unsafe extern "C" fn(Program, *mut usize) -> Status;
        type Get = unsafe extern "C" fn(Program, *mut u8) -> Status;
        let mut size = 0;
        // SAFETY: all three pairs of functions have these types, and the buffer has the size that the first gives.
        unsafe {
            symbol::<Size>(&self.library, &format!("nvrtcGet{what}Size"))?(program, &mut size);
            let mut bytes = vec![0; size];
            if size > 0 {
                symbol::<Get>(&self.library, &format!("nvrtcGet{what}"))?(program, bytes.as_mut_ptr());
            }
            Ok(bytes)
        }
    }
}
