//! Starts `watchdog.sh` and sends it requests. Its owner is the process that uses the cluster.

use std::fmt;
use std::io::{BufRead, BufReader, PipeReader, PipeWriter, Read, Write, pipe};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Child;

use super::account::Account;
use crate::dev::Error;

/// A process that makes the cluster and outlives its owner for just long enough to remove it.
///
/// The kernel closes `requests` however the owner ends. The pipe is close-on-exec, so no other
/// child of the owner holds it open.
pub(super) struct Watchdog {
    process: Child,
    requests: PipeWriter,
    replies: BufReader<PipeReader>,
}

impl Watchdog {
    pub(super) fn spawn(account: &Account, binaries: &Path, folder: &Path) -> Result<Self, Error> {
        let spawn = || -> std::io::Result<Self> {
            let (stdin, requests) = pipe()?;
            let (replies, stdout) = pipe()?;
            let process = account
                .command("/bin/sh")
                .args(["-c", include_str!("watchdog.sh"), "durable-watchdog"])
                .args([binaries, folder])
                .stdin(stdin)
                .stderr(stdout.try_clone()?)
                .stdout(stdout)
                // A process group of its own keeps Ctrl-C, and a kill of the owner's group, from reaching the watchdog.
                .process_group(0)
                .spawn()?;
            Ok(Self { process, requests, replies: BufReader::new(replies) })
        };
        spawn().map_err(|cause| failed(format_args!("{account} cannot run /bin/sh: {cause}")))
    }

    /// Runs `initdb`. The password's verifier goes through the pipe because arguments are public.
    pub(super) fn initialise(&mut self, verifier: &str) -> Result<(), Error> {
        self.request(verifier).map(drop)
    }

    /// Starts the server and waits until it accepts connections. Returns false if `port` is taken.
    pub(super) fn start_server(&mut self, port: u16) -> Result<bool, Error> {
        self.request(&port.to_string())
    }

    /// Stops the server with no checkpoint, if it is running.
    pub(super) fn halt_server(&mut self) -> Result<(), Error> {
        self.request("halt").map(drop)
    }

    fn request(&mut self, line: &str) -> Result<bool, Error> {
        // If the watchdog has gone, what it wrote says why better than a broken pipe does.
        let _ = self.requests.write_all(format!("{line}\n").as_bytes());
        let mut complaints = Vec::new();
        for reply in self.replies.by_ref().split(b'\n').map_while(Result::ok) {
            match reply.as_slice() {
                b"done" => return Ok(true),
                b"port taken" => return Ok(false),
                other => complaints.push(String::from_utf8_lossy(other).into_owned()),
            }
        }
        Err(failed(complaints.join("\n").trim()))
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let _ = self.requests.write_all(b"stop\n");
        let _ = self.process.wait();
    }
}

fn failed(cause: impl fmt::Display) -> Error {
    Error::new(
        format_args!("cannot start a private Postgres cluster: {cause}"),
        "correct that (TMPDIR chooses its folder, DURABLE_PG_BIN its binaries), or set DATABASE_URL",
    )
}
