//! Tells glibc's allocator when to give freed memory back to the system.
#![allow(unsafe_code)]

#[cfg(target_env = "gnu")]
mod glibc {
    use std::ffi::c_int;

    pub const M_TRIM_THRESHOLD: c_int = -1;
    pub const M_MMAP_THRESHOLD: c_int = -3;

    // SAFETY: these are glibc's declarations, and the functions may be called at any time, from any thread.
    unsafe extern "C" {
        pub safe fn malloc_trim(pad: usize) -> c_int;
        pub safe fn mallopt(parameter: c_int, value: c_int) -> c_int;
    }
}

/// Keeps what one batch has freed for the next, which spares the kernel clearing those pages again.
pub fn hold_heap() {
    #[cfg(target_env = "gnu")]
    for (parameter, bytes) in [(glibc::M_MMAP_THRESHOLD, 8 << 20), (glibc::M_TRIM_THRESHOLD, 32 << 20)] {
        glibc::mallopt(parameter, bytes);
    }
}

/// For an idle process.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    glibc::malloc_trim(0);
}
