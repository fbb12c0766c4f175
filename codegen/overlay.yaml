# What we know about Sume that its document does not say. Routes are matched by method and path,
# whatever their {placeholders} are called. The drift report names entries that are no longer needed.

# Rules that override the document. A write with no rule and no sign of payment needs a cap or
# `paid=False` from each caller. A rule for a route that the document lacks waits until it has it.
#   paid:       true: the call needs a cap and gets a key. false: it is free
#   resendable: it is safe to retry even if an earlier attempt may have reached Sume
#   makes_job:  the paid call starts a job or run, so a 2xx reply must name one
#   pages:      the method follows the cursor
rules:
  POST /v1/agent/completions: {paid: true, resendable: true, makes_job: true}
  POST /v1/image-router/generate: {paid: true, resendable: true, makes_job: true}
  POST /v1/video-router/generate: {paid: true, resendable: true, makes_job: true}
  POST /v1/sume/remix/motion-transfer/v1.0: {paid: true, resendable: true, makes_job: true}
  POST /v1/sume/remix/object-swap/v1.0: {paid: true, resendable: true, makes_job: true}
  POST /v1/sume/remix/restyle/v1.0: {paid: true, resendable: true, makes_job: true}
  POST /v1/sume/remix-lite/object-swap/v1.0: {paid: true, resendable: true, makes_job: true}
  # Public integrations pay for these. Whether they honour a key or name a job is left to the document.
  POST /v1/images: {paid: true}
  POST /v1/avatar-1.0/generate: {paid: true}
  POST /v1/music-router/generate: {paid: true}
  POST /v1/tts-router/generate: {paid: true}
  POST /v1/kling/3.0/motion-control: {paid: true}
  POST /v1/video-captions: {paid: true}
  POST /v1/video-upscale-1.0/upscale: {paid: true}
  POST /v1/rmbg-1.0/remove: {paid: true}
  POST /v1/video-trim: {paid: true}
  POST /v1/audio-detach: {paid: true}
  # The free writes.
  POST /v1/generation/admission-preview: {paid: false}
  POST /v1/open/estimate: {paid: false, resendable: true}
  POST /v1/jobs/{id}/cancel: {paid: false, resendable: true}
  # A key made from the body would give two files of one size the same URL.
  POST /v1/files/generate-upload-url: {paid: false, resendable: true}
  GET /v1/jobs:
    pages: {items: [data, jobs], cursor: [data, next_cursor], parameter: starting_after}

# What the hand-written code calls, with the body fields it uses. A document that lacks any is refused.
needs:
  POST /v1/agent/completions: [instruction, generation_spend_cap_usd]
  POST /v1/image-router/generate: [model, prompt]
  POST /v1/video-router/generate: [model]
  POST /v1/open/estimate: []
  GET /v1/open/balance: []
  GET /v1/open/catalog: []
  GET /v1/jobs: []
  GET /v1/jobs/{id}: []
  GET /v1/jobs/{id}/status: []
  GET /v1/jobs/{id}/result: []
  POST /v1/jobs/{id}/cancel: []
  POST /v1/files/generate-upload-url: []

# Live routes that the document lacks, as OpenAPI operations. Each is used only until the document has it.
additions:
  POST /v1/open/estimate:
    summary: Price a router request.
    description: Free. It does not validate the request, and a model that it does not list is a 404.
    requestBody:
      required: true
      content:
        application/json:
          schema:
            type: object
            required: [model, input]
            properties:
              model: {type: string}
              input: {type: object, description: The request's other fields.}
    responses:
      '200':
        description: OK.
        content:
          application/json:
            schema:
              type: object
              required: [data]
              properties:
                data:
                  type: object
                  required: [usd, usd_micros]
                  properties:
                    model: {type: string}
                    currency: {type: string}
                    usd: {type: string, description: A decimal number of US dollars.}
                    usd_micros: {type: integer}
                    route: {type: string}
                    billing:
                      type: object
                      properties:
                        unit: {type: string}
                        quantity: {type: number, description: Can be fractional.}
                        duration_seconds: {type: number}
                        resolution: {type: string}
  GET /v1/open/balance:
    summary: Get the balance.
    responses:
      '200':
        description: OK.
        content:
          application/json:
            schema:
              type: object
              required: [data]
              properties:
                data:
                  type: object
                  required: [balance, balance_usd_micros]
                  properties:
                    balance: {type: number}
                    balance_usd_micros: {type: integer}
  GET /v1/open/catalog:
    summary: List models and their prices.
    responses:
      '200':
        description: OK.
        content:
          application/json:
            schema:
              type: object
              required: [data]
              properties:
                data:
                  type: object
                  required: [models]
                  properties:
                    currency: {type: string}
                    models:
                      type: array
                      items:
                        type: object
                        required: [id]
                        properties:
                          id: {type: string, description: May hold a slash.}
                          slug: {type: string}
                          name: {type: string}
                          kind: {type: string}
                          description: {type: string}
                          company:
                            type: object
                            properties:
                              slug: {type: string}
                              name: {type: string}
                          modes:
                            type: array
                            items: {type: string}
                          constraints:
                            type: array
                            items: {type: string}
                          pricing:
                            type: object
                            properties:
                              currency: {type: string}
                              unit: {type: string}
                              qualifier: {type: string}
                              from_usd: {type: string}
                              from_usd_micros: {type: integer}
                              to_usd: {type: string}
                              options:
                                type: array
                                items:
                                  type: object
                                  properties:
                                    label: {type: string}
                                    usd: {type: string}
                                    usd_micros: {type: integer}
                                    route: {type: string}
                                    resolution: {type: string}
                                    quality: {type: string}
                                    audio: {type: boolean}
                          capabilities:
                            type: object
                            properties:
                              routes:
                                type: array
                                description: The routes that this row prices, each as a method and a path.
                                items: {type: string}
                              text_to_video: {type: boolean}
                              image_to_video: {type: boolean}
                              end_frame: {type: boolean}
                              reference_images: {type: boolean}
                              reference_videos: {type: boolean}
                              reference_audios: {type: boolean}
                              video_to_video: {type: boolean}
                              audio: {type: boolean}
                              lipsync: {type: boolean}
                              text_to_image: {type: boolean}
                              image_edit: {type: boolean}
                              resolutions:
                                type: array
                                items: {type: string}
                              aspect_ratios:
                                type: array
                                items: {type: string}
                              qualities:
                                type: array
                                items: {type: string}
                              output_formats:
                                type: array
                                items: {type: string}
                              max_images: {type: integer}
                              duration_seconds:
                                type: object
                                properties:
                                  min: {type: number}
                                  max: {type: number}
                              duration_values:
                                type: array
                                items: {type: number}
                          request_fields: {type: object}
