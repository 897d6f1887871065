//! A person's view of a device's screen, which holds the device only while a page asks for frames.

use std::{collections::HashMap, sync::Arc, time::Duration};

use axum::{
    Json,
    http::header,
    response::{IntoResponse, Response},
};
use bmahs_device::Progress;
use bmahs_gateway::session::{CallArgs, CallReport, CallTarget, Intent, Session};
use bmahs_protocol::{DeviceId, Fields, common};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    calls::{DeviceRequest, cancel_on_hang_up, find_device, respond},
    logins::Operator,
};

/// A page asks for several frames a second, so one that has not asked for this long has been closed.
const VIEW_TIMEOUT: Duration = Duration::from_secs(3);

/// The screens that one operator is viewing.
#[derive(Default)]
pub(super) struct ScreenViews(Mutex<HashMap<DeviceId, ScreenView>>);

struct ScreenView {
    running_requests: usize,
    last_frame: Instant,
}

/// Returns the current frame as a JPEG, or a failure as JSON.
pub(super) async fn frame(operator: Operator, Json(request): Json<DeviceRequest>) -> Response {
    let Operator { owner, screen_views, .. } = operator;
    cancel_on_hang_up(owner.session.context(Progress::default()), |context| async move {
        let device = match find_device(&owner.session, &request.device) {
            Ok(device) => device,
            Err(failure) => return respond(CallReport::new("screen", Err(failure))),
        };
        screen_views.begin_request(&device.id);
        let frame = owner.screens().glance(&device, &context).await;
        screen_views.end_request(&device.id);
        match frame {
            Ok(jpeg) => ([(header::CONTENT_TYPE, "image/jpeg")], jpeg).into_response(),
            Err(report) => respond(report),
        }
    })
    .await
}

impl ScreenViews {
    /// Gives back the devices whose frames no page asks for any more.
    pub fn sweep(&self, session: &Arc<Session>) {
        let mut views = self.0.lock();
        let ended = views.extract_if(|_, view| view.running_requests == 0 && view.last_frame.elapsed() >= VIEW_TIMEOUT);
        for (id, _) in ended {
            if session.holds(&id) {
                tokio::spawn(release(session.clone(), id));
            }
        }
    }

    fn begin_request(&self, id: &DeviceId) {
        let mut views = self.0.lock();
        let view = views.entry(id.clone()).or_insert(ScreenView { running_requests: 0, last_frame: Instant::now() });
        view.running_requests += 1;
    }

    fn end_request(&self, id: &DeviceId) {
        if let Some(view) = self.0.lock().get_mut(id) {
            view.running_requests -= 1;
            view.last_frame = Instant::now();
        }
    }
}

async fn release(session: Arc<Session>, id: DeviceId) {
    let Ok(device) = find_device(&session, &id) else { return };
    let context = session.context(Progress::default());
    session
        .call(CallTarget::Resolved(&device), common::RELEASE, CallArgs::Json(&Fields::new()), Intent::Any, &context)
        .await;
}
