//! Lets one process at a time work with a peripheral.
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

/// The claim of a radio that no other process can use.
pub struct Unshared;

impl Claim for Unshared {
    fn is_wanted(&self) -> bool {
        false
    }
}

/// Claims by listening on an abstract socket. All users of the machine share those names, and no file is needed.
/// Whoever finds the name taken connects to it, which tells each of the two about the other.
#[cfg(target_os = "linux")]
pub async fn by_socket(name: &str) -> Result<Arc<dyn Claim>, Error> {
    use std::os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener},
    };

    struct Socket(UnixListener);

    impl Claim for Socket {
        fn is_wanted(&self) -> bool {
            self.0.incoming().take_while(Result::is_ok).count() > 0
        }
    }

    let name = format!("bmahs-mcp/{name}");
    match UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).map_err(failed)?) {
        Ok(listener) => {
            listener.set_nonblocking(true).map_err(failed)?;
            Ok(Arc::new(Socket(listener)))
        }
        Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => {
            let holder = tokio::net::UnixStream::connect(format!("\0{name}")).await.and_then(|it| it.peer_cred());
            // A process in another container has the id 0 here.
            let process = holder.ok().and_then(|holder| holder.pid()).filter(|id| *id > 0);
            Err(Error::InUse(process.map(i32::unsigned_abs)))
        }
        Err(error) => Err(failed(error)),
    }
}

/// Claims by locking a file in `folder`. Windows lets nobody read a locked file, so the holder's id has a file of its
/// own. Whoever finds the lock taken makes a third.
#[cfg(any(test, not(target_os = "linux")))]
pub fn by_file(folder: &std::path::Path, name: &str) -> Result<Arc<dyn Claim>, Error> {
    use std::{
        fs::{self, File, TryLockError},
        path::PathBuf,
    };

    struct Locked {
        _lock: File,
        request: PathBuf,
    }

    impl Claim for Locked {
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
            Ok(Arc::new(Locked { _lock: lock, request: path("wanted") }))
        }
        Err(TryLockError::WouldBlock) => {
            _ = File::create(path("wanted"));
            Err(Error::InUse(fs::read_to_string(path("pid")).ok().and_then(|id| id.parse().ok())))
        }
        Err(TryLockError::Error(error)) => Err(failed(error)),
    }
}

fn failed(error: std::io::Error) -> Error {
    Error::Failed(format!("the peripheral could not be reserved for this process: {error}"))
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
