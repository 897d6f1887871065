// Under launchd the program answers for itself, and macOS asks the user only on behalf of one that gives its reasons.
#[cfg(target_os = "macos")]
embed_plist::embed_info_plist!("../packaging/Info.plist");

fn main() -> std::process::ExitCode {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    share_one_heap();
    bmahs_mcp::front::cli::main()
}

/// glibc gives each thread a heap of its own. Work on files goes to whichever thread is free, so over hours each of
/// those heaps would grow to hold the largest job.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code, reason = "glibc's allocator has no other way to be set from inside a process")]
fn share_one_heap() {
    // SAFETY: the call takes no pointer, and no other thread is running yet.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}
