//! The operations `pair` and `unpair`. The grant and the PIN are the operator's, and never arguments.

use std::time::Duration;

use bmahs_ble_decode::Address;
use bmahs_protocol::{Arg, Code, Failure};
use bmahs_source::Access;

use super::{
    Op, Reply, Request, Target,
    gatt::{expect_address, on_peripheral},
};
use crate::{blea, problem::Problem, results::Pairing, wanted::Wanted};

/// Someone may have to press a button on the peripheral.
const PAIRING: Duration = Duration::from_secs(60);

pub fn ops() -> Vec<Op> {
    let operation = |name, description| {
        let search = Arg::number("scan_timeout", "How long to listen for it.").unit("s").range(0.001..=600.0);
        on_peripheral(name, description)
            .arg(search.optional())
            .arg(expect_address())
            .result("It is now so, and stays so for every program on this machine.")
            .returns(Arg::bool("changed", "False if it was so already."))
    };
    let pair =
        operation("pair", "Pairs with a peripheral. It needs the operator's grant, and the operator holds any PIN.");
    let unpair = operation("unpair", "Removes the pairing with a peripheral. It needs the operator's grant.");
    let ops = [Op::new(pair, |it| Box::pin(run_pair(it))), Op::new(unpair, |it| Box::pin(run_unpair(it)))];
    let lasts = |it: &Request| it.seconds("scan_timeout").unwrap_or_default() + patience(it) * 2;
    ops.map(|op| op.access(Access::None).lasting(lasts).timed().shaped()).into()
}

async fn run_pair(request: &Request) -> Reply {
    admitted(request).await?;
    let mut target = request.target().await?;
    target.timeout = Some(patience(request));
    let mut connection = target.open().await?;
    request.context.progress.report("Pairing");
    let changed = connection.pair().await?;
    Ok(blea::result(&target.finished(Pairing { is_pair: true, changed, search: request.search() })))
}

/// It need not be in range, since it is this machine that forgets.
async fn run_unpair(request: &Request) -> Reply {
    let (address, central) = (admitted(request).await?, &request.fleet.central);
    central.ready().await?;
    let target = Target::new(request, request.sighting(address));
    target.disconnect().await;
    let changed = central.unpair(address, request.timeout(), &request.sent).await?;
    Ok(blea::result(&target.finished(Pairing { is_pair: false, changed, search: request.search() })))
}

async fn admitted(request: &Request) -> Result<Address, Problem> {
    if !matches!(request.unaliased(request.call.get::<String>("peripheral")?.parse()?), Wanted::Address(_)) {
        return Err(Problem::config("Anyone can advertise a name, so give the peripheral's address."));
    }
    let address = request.address().await?;
    request.fleet.central.may_pair(address)?;
    if request.owners.is_shared(&request.context.owner, address) {
        let message = "Another caller has a link to this peripheral, which a change of pairing could cut.";
        return Err(Failure::new(Code::Busy, message).into());
    }
    Ok(address)
}

fn patience(request: &Request) -> Duration {
    request.seconds("timeout").unwrap_or(PAIRING)
}
