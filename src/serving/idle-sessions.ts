import type { ServerHttp2Session, ServerHttp2Stream } from 'node:http2';
import type { Duplex } from 'node:stream';

/**
 * Ends an HTTP/2 connection that has been quiet for `idleMs`, unless it has a call and its peer answers a ping. After a
 * protocol error Node stops reading, and sees neither its streams end nor its peer leave, so closing is not enough.
 * Returns the way to mark a stream as a call.
 */
export function endWhenIdle(
  session: ServerHttp2Session,
  socket: Duplex,
  idleMs: number,
): (call: ServerHttp2Stream) => void {
  let calls = 0;
  let cutOff: NodeJS.Timeout | undefined;
  socket.once('close', () => clearTimeout(cutOff));
  session.setTimeout(idleMs);
  session.on('timeout', () => {
    cutOff ??= setTimeout(() => socket.destroy(), idleMs).unref();
    if (calls === 0) return session.close();
    // Node also calls back at once if the peer has said that it will start no more calls. Those under way may go on.
    session.ping(() => {
      if (session.destroyed) return;
      clearTimeout(cutOff);
      cutOff = undefined;
      session.setTimeout(idleMs);
    });
  });
  return (call) => {
    if (call.destroyed) return;
    calls++;
    call.once('close', () => calls--);
  };
}
