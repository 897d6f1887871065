//! Lets one process at a time work with a peripheral, or with a proxy.
//!
//! A system gives all programs the same link. Two gateways on it would take each other's replies, and close it under
//! each other. The system frees a claim when its process dies.

use std::sync::Arc;

use super::Error;

/// This process has a peripheral to itself until this is dropped.
pub trait Claim: Send + Sync + 'static {
    /// Returns true if another process has asked for the peripheral since the last call.
    fn is_wanted(&self) -> bool;
}

/// This is the claim of a radio that no other process can use.
pub struct Unshared;

impl Claim for Unshared {
    fn is_wanted(&self) -> bool {
        false
    }
}

/// Reserves `name` for this process. If another has it, this fails at once and asks the other to let go.
pub async fn claim(name: &str) -> Result<Arc<dyn Claim>, Error> {
    #[cfg(target_os = "linux")]
    return by_socket(name).await;
    // On macOS and Windows the folder for temporary files is the user's own.
    #[cfg(not(target_os = "linux"))]
    return by_file(&std::env::temp_dir().join("bmahs-mcp"), name);
}

/// Claims by listening on an abstract socket. All users of the machine share those names, and no file is needed.
/// Whoever finds the name taken connects to it, which tells each of the two about the other.
#[cfg(target_os = "linux")]
async fn by_socket(name: &str) -> Result<Arc<dyn Claim>, Error> {
    use std::os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener},
    };

    struct SocketClaim(UnixListener);

    impl Claim for SocketClaim {
        fn is_wanted(&self) -> bool {
            let mut is_wanted = false;
            while self.0.accept().is_ok() {
                is_wanted = true;
            }
            is_wanted
        }
    }

    let name = format!("bmahs-mcp/{name}");
    let address = SocketAddr::from_abstract_name(&name).map_err(failed)?;
    match UnixListener::bind_addr(&address) {
        Ok(listener) => {
            listener.set_nonblocking(true).map_err(failed)?;
            Ok(Arc::new(SocketClaim(listener)))
        }
        Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => Err(Error::InUse(ask_holder(&name).await)),
        Err(error) => Err(failed(error)),
    }
}

/// Asks the process that listens under that abstract name to let go, and returns its id if that can be learnt.
#[cfg(target_os = "linux")]
async fn ask_holder(name: &str) -> Option<u32> {
    let stream = tokio::net::UnixStream::connect(format!("\0{name}")).await.ok()?;
    let process = stream.peer_cred().ok()?.pid()?;
    // A process in another container has the id 0 here.
    (process > 0).then_some(process.unsigned_abs())
}

/// Claims by locking a file in `folder`. Windows lets nobody read a locked file, so the holder's id has a file of its
/// own. Whoever finds the lock taken makes a third file, which asks the holder to let go.
#[cfg(any(test, not(target_os = "linux")))]
fn by_file(folder: &std::path::Path, name: &str) -> Result<Arc<dyn Claim>, Error> {
    use std::{
        fs::{self, File, TryLockError},
        path::PathBuf,
    };

    struct FileClaim {
        _lock: File,
        request: PathBuf,
    }

    impl Claim for FileClaim {
        fn is_wanted(&self) -> bool {
            fs::remove_file(&self.request).is_ok()
        }
    }

    let path = |extension| folder.join(format!("{name}.{extension}"));
    fs::create_dir_all(folder).map_err(failed)?;
    let lock = File::options().create(true).truncate(false).write(true).open(path("lock")).map_err(failed)?;
    match lock.try_lock() {
        Ok(()) => {
            _ = fs::remove_file(path("wanted"));
            fs::write(path("pid"), std::process::id().to_string()).map_err(failed)?;
            Ok(Arc::new(FileClaim { _lock: lock, request: path("wanted") }))
        }
        Err(TryLockError::WouldBlock) => {
            _ = File::create(path("wanted"));
            let holder = fs::read_to_string(path("pid")).unwrap_or_default();
            Err(Error::InUse(holder.parse().ok()))
        }
        Err(TryLockError::Error(error)) => Err(failed(error)),
    }
}

fn failed(error: std::io::Error) -> Error {
    Error::Failed(format!("it could not be reserved for this process: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn check(claim: impl AsyncFn(&str) -> Result<Arc<dyn Claim>, Error>) {
        let name = uuid::Uuid::new_v4().to_string();
        let held = claim(&name).await.unwrap();
        assert!(!held.is_wanted());
        assert!(claim(&format!("{name}-another")).await.is_ok());
        assert_eq!(claim(&name).await.err(), Some(Error::InUse(Some(std::process::id()))));
        assert!(held.is_wanted());
        assert!(!held.is_wanted());
        drop(held);
        // A child that another test is starting has a copy of our descriptors for a moment.
        while claim(&name).await.is_err() {
            tokio::task::yield_now().await;
        }
    }

    #[cfg(target_os = "linux")]
    #[tokio::test]
    async fn a_socket_admits_one_process_and_tells_it_of_the_next() {
        check(async |name| by_socket(name).await).await;
    }

    #[tokio::test]
    async fn a_file_admits_one_process_and_tells_it_of_the_next() {
        let folder = tempfile::tempdir().unwrap();
        check(async |name| by_file(folder.path(), name)).await;
    }
}
