//! The only case in which a call is sent twice.

use bmahs_protocol::{Code, Failure, Reply, Token};

/// The token that a device has just refused. An exclusive device may have issued none.
#[derive(Clone)]
pub struct Refused(pub Option<Token>);

/// Sends a call with `token`. If the device answers `unauthorized` and the caller `may_resend`, sends it once more
/// with the token that `replace` gives. Returns the last reply, and the token that it answers.
///
/// That is the one refusal which proves that nothing was carried out, and which another token can mend.
pub async fn send_with_token<S, R>(
    mut token: Option<Token>,
    may_resend: bool,
    send: impl Fn(Option<Token>) -> S,
    replace: impl FnOnce(Refused) -> R,
) -> Result<(Reply, Option<Token>), Failure>
where
    S: Future<Output = Result<Reply, Failure>>,
    R: Future<Output = Result<Option<Token>, Failure>>,
{
    let mut reply = send(token.clone()).await?;
    if may_resend && reply.outcome.as_ref().is_err_and(|failure| failure.code == Code::Unauthorized) {
        token = replace(Refused(token)).await?;
        reply = send(token.clone()).await?;
    }
    Ok((reply, token))
}
