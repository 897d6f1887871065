//! The audit trail's files. They are numbered and never renamed, so that a reader can follow them.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, Read, Seek, SeekFrom, Write},
    ops::Range,
    path::{Path, PathBuf},
};

use crate::{config::Config, state};

/// The oldest goes as a whole, so this many keep most of the room in use.
const FILES: u64 = 8;
const BLOCK: u64 = 64 << 10;

/// The numbers of the files in `dir`, oldest first.
pub(super) fn numbers(dir: &Path) -> io::Result<Vec<u64>> {
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let number =
        |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("audit-")?.strip_suffix(".jsonl")?.parse().ok();
    let mut numbers: Vec<_> = entries.flatten().filter_map(number).collect();
    numbers.sort_unstable();
    Ok(numbers)
}

pub(super) fn path(dir: &Path, number: u64) -> PathBuf {
    dir.join(format!("audit-{number:06}.jsonl"))
}

/// Another process may be in the middle of the last line, or have just removed the file.
pub(super) fn whole_lines(dir: &Path, number: u64, offset: u64) -> io::Result<Vec<u8>> {
    read(dir, number, offset..u64::MAX)
}

/// The last block of whole lines before `end`, and where it starts. It is empty only at the start of the file.
pub(super) fn lines_before(dir: &Path, number: u64, end: u64) -> io::Result<(u64, Vec<u8>)> {
    let end = end.min(fs::metadata(path(dir, number)).map_or(0, |file| file.len()));
    let mut span = BLOCK;
    loop {
        let start = end.saturating_sub(span);
        let mut lines = read(dir, number, start..end)?;
        let torn = memchr::memchr(b'\n', &lines).filter(|_| start > 0).map_or(0, |end| end + 1);
        if start == 0 || torn < lines.len() {
            return Ok((start + torn as u64, lines.split_off(torn)));
        }
        span *= 2;
    }
}

fn read(dir: &Path, number: u64, range: Range<u64>) -> io::Result<Vec<u8>> {
    let mut file = match File::open(path(dir, number)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        file => file?,
    };
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(range.start))?;
    file.take(range.end - range.start).read_to_end(&mut bytes)?;
    bytes.truncate(memchr::memrchr(b'\n', &bytes).map_or(0, |end| end + 1));
    Ok(bytes)
}

/// How large the trail may be.
#[derive(Clone, Copy)]
pub(super) struct Limit {
    pub bytes: u64,
    /// This is true if the limit is meant for every process, and so may cut what a larger one has let grow.
    pub may_shrink: bool,
}

/// The right to write the trail, which one process has at a time.
pub(super) struct Writer<'a> {
    dir: &'a Path,
    limit: Limit,
    _lock: File,
}

impl<'a> Writer<'a> {
    pub fn lock(dir: &'a Path, limit: Limit) -> io::Result<Self> {
        state::create_dir(dir)?;
        let lock = open(&dir.join("audit.lock"))?;
        lock.lock()?;
        Ok(Self { dir, limit, _lock: lock })
    }

    /// Moves whole lines from `lines` to the trail. What is left there was not written.
    pub fn append(&self, lines: &mut Vec<u8>) -> io::Result<()> {
        let mut numbers = numbers(self.dir)?;
        let mut number = numbers.pop().unwrap_or(1);
        while !lines.is_empty() {
            let mut file = open(&path(self.dir, number))?;
            let length = file.seek(SeekFrom::End(0))?;
            let mut file_limit = self.limit.bytes / FILES;
            if length + lines.len() as u64 >= file_limit {
                file_limit = self.shared_file_limit()?;
            }
            let room = file_limit.saturating_sub(length + 1).min(lines.len() as u64) as usize;
            let mut fitting = memchr::memrchr(b'\n', &lines[..room]);
            if fitting.is_none() && length == 0 {
                fitting = memchr::memchr(b'\n', lines);
            }
            let Some(end) = fitting else {
                numbers.push(number);
                number += 1;
                for old in numbers.drain(..numbers.len().saturating_sub(FILES as usize - 1)) {
                    fs::remove_file(path(self.dir, old))?;
                }
                continue;
            };
            if let Err(error) = end_line(&mut file, length).and_then(|()| file.write_all(&lines[..=end])) {
                // These lines will be written again.
                file.set_len(length)?;
                return Err(error);
            }
            lines.drain(..=end);
        }
        Ok(())
    }

    /// A file that is over this process's limit shows that another has a larger one, and its records are not ours to cut.
    fn shared_file_limit(&self) -> io::Result<u64> {
        let own = self.limit.bytes / FILES;
        let mut largest = 0;
        for number in numbers(self.dir)? {
            largest = largest.max(fs::metadata(path(self.dir, number))?.len());
        }
        if self.limit.may_shrink || largest <= own {
            return Ok(own);
        }
        // The other's files may not be full yet.
        let usual = (u64::from(Config::default().audit_max_mb) << 20) / FILES;
        Ok(largest.max(usual))
    }
}

/// A crash may have left half a line, which would swallow the next.
fn end_line(file: &mut File, length: u64) -> io::Result<()> {
    let mut last = [b'\n'];
    if length > 0 {
        file.seek(SeekFrom::End(-1))?;
        file.read_exact(&mut last)?;
    }
    if last == [b'\n'] { Ok(()) } else { file.write_all(b"\n") }
}

fn open(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.read(true).write(true).create(true).truncate(false).open(path)
}
